//! The life of one grant. Its keeper makes every call to control for it, so concurrent misses share one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hatchway_api::internal::{GrantAnswer, GrantRequest, RouteRequest, path};
use hatchway_api::now;
use hatchway_client::Error;
use hatchway_policy::capability::LIFE;
use hatchway_policy::grant::{Grant, Holder};
use hatchway_policy::route::Route;
use hatchway_policy::{Reason, Time};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Proxy;
use crate::grants::{Entry, Standing, Want};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A token is looked up once more this long before it expires, in case the feed did not bring its extension.
const LAST_CALL: Duration = Duration::from_secs(2);
/// What a grant is charged, so that no tenant can fill the cache.
const GRANT_MEMORY: usize = 8 * 1024;
pub const FIRST_CALL_LIMIT: Duration = Duration::from_secs(5);

pub async fn keep(proxy: Arc<Proxy>, entry: Arc<Entry>, answer: watch::Sender<Option<bool>>) {
    let first = timeout(FIRST_CALL_LIMIT, async {
        let _turn = proxy.grants.first_calls.acquire().await;
        Box::pin(fetch(&proxy, &entry, Want::Renewal)).await
    });
    let mut answered = first.await.unwrap_or(false);
    let had_grant = matches!(**entry.standing.load(), Standing::Granted(_));
    proxy.grants.unknown.fetch_sub(1, Ordering::Relaxed);
    loop {
        let grant = match &**entry.standing.load() {
            Standing::Granted(grant) => Some(grant.clone()),
            Standing::Unknown | Standing::Denied(_) | Standing::Overdrawn(_) => None,
        };
        let Some(grant) = grant else { break };
        *entry.wanted.lock() = None;
        answer.send_replace(Some(answered));
        let not_before = if answered { Time::default() } else { now() + RETRY_AFTER };
        match next_call(&proxy, &entry, &grant, not_before).await {
            Next::Call(want) => answered = Box::pin(fetch(&proxy, &entry, want)).await,
            Next::Unused => return,
            Next::Over => break,
        }
    }
    proxy.grants.remove(&entry, || false);
    // Not for a credential that was never good, or anyone could keep a sandbox's streams busy.
    if had_grant {
        entry.recheck();
    }
}

enum Next {
    Call(Want),
    /// It has been removed.
    Unused,
    /// Its streams must end.
    Over,
}

async fn next_call(proxy: &Proxy, entry: &Arc<Entry>, grant: &Grant, not_before: Time) -> Next {
    let renews_at = match grant.holder {
        Holder::Token { expires } if grant.authorised < expires - LAST_CALL => {
            grant.renews_at().min(expires - LAST_CALL)
        }
        _ => grant.renews_at(),
    };
    // The cache and the keeper hold it, and so does every request and stream.
    let in_use = || entry.used.load(Ordering::Relaxed) || Arc::strong_count(entry) > 2;
    loop {
        let (now, wanted) = (now(), *entry.wanted.lock());
        if entry.revoked.load(Ordering::Acquire) || now >= grant.lapses_at() {
            return Next::Over;
        }
        let wake_at = match wanted {
            Some(want) => return Next::Call(want),
            None if now < renews_at.max(not_before) => renews_at.max(not_before),
            None if in_use() => return Next::Call(Want::Renewal),
            None if now < grant.authorised + LIFE => grant.authorised + LIFE,
            None if proxy.grants.remove(entry, in_use) => return Next::Unused,
            None => continue,
        };
        _ = timeout(wake_at.min(grant.lapses_at()).since(now), entry.attention.notified()).await;
    }
}

/// False if control did not answer, which leaves the grant as it was.
async fn fetch(proxy: &Proxy, entry: &Entry, want: Want) -> bool {
    // From before the call, so that a slow answer does not lengthen the authorisation.
    let asked = now();
    let fresh = match ask(proxy, entry, asked).await {
        Ok(fresh) => fresh,
        Err(error) => {
            hatchway_node::limited!(warn, %error, "cannot get a grant");
            return false;
        }
    };
    let standing = match (fresh, &**entry.standing.load()) {
        (Standing::Granted(fresh), Standing::Granted(held)) if want == Want::Repair => {
            Standing::Granted(held.repaired(fresh))
        }
        (Standing::Granted(fresh), Standing::Unknown) => {
            let account = || proxy.tenants.account(&fresh.sandbox.tenant, proxy.settings.memory);
            match entry.sandbox.account.get_or_init(account).charge(GRANT_MEMORY).map(|charge| entry.charge.set(charge))
            {
                Ok(_) => Standing::Granted(fresh),
                Err(overdrawn) => Standing::Overdrawn(overdrawn),
            }
        }
        (fresh, held) => {
            if matches!(held, Standing::Granted(_)) {
                entry.used.store(false, Ordering::Relaxed);
            }
            fresh
        }
    };
    entry.standing.store(Arc::new(standing));
    true
}

async fn ask(proxy: &Proxy, entry: &Entry, authorised: Time) -> Result<Standing, Error> {
    let sandbox = entry.sandbox.id.clone();
    if let Some(presented) = &entry.presented {
        let request = RouteRequest { sandbox, after: None, wake: false };
        let Some(route) = proxy.node.call::<Option<Route>>(path::ROUTE, &request).await? else {
            return Ok(Standing::Denied(Reason::Sandbox.into()));
        };
        entry.sandbox.offer(route);
        let sandbox = presented.claims().execution.sandbox.clone();
        return Ok(Standing::Granted(Grant {
            sandbox,
            holder: Holder::Pinned,
            capability: Some(presented.clone()),
            authorised,
        }));
    }
    let (token, first) = ((!entry.is_nobodys).then_some(entry.credential), entry.charge.get().is_none());
    let request = GrantRequest { token, sandbox, purpose: entry.purpose, first };
    let granted = match proxy.node.call(path::GRANT, &request).await? {
        GrantAnswer::Granted(granted) => *granted,
        GrantAnswer::Denied(reason) => return Ok(Standing::Denied(reason.into())),
    };
    // One whose key was revoked while it was on its way is no capability, and another is asked for.
    let capability = match &granted.capability {
        Some(capability) => proxy.node.verify(capability.expose()).await.ok().map(Arc::new),
        None => None,
    };
    let holder = granted.token.as_ref().map_or(Holder::Public, |token| Holder::Token { expires: token.expires });
    granted.token.map(|token| entry.token.set(token));
    let sandbox = granted.route.sandbox.clone();
    entry.sandbox.offer(granted.route);
    Ok(Standing::Granted(Grant { sandbox, holder, capability, authorised }))
}
