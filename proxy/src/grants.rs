//! The grant cache: one entry for each credential, sandbox and purpose in use. `renewal` keeps each one fresh.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use hatchway_api::internal::GrantedToken;
use hatchway_api::secret::TOKEN_PREFIX;
use hatchway_api::{Code, Digest, Secret, now};
use hatchway_node::Trust;
use hatchway_policy::grant::{Facts, Grant, Lapse, Obstacle, Pass};
use hatchway_policy::route::Route;
use hatchway_policy::{Purpose, Reason, Rejection, SandboxId, Signed, Time};
use hatchway_tunnel::memory::{Charge, Overdrawn};
use hatchway_tunnel::signal::Signal;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, watch};

use crate::caller::Denial;
use crate::metrics::{GRANTS, HOT};
use crate::refusal::Refusal;
use crate::sandboxes::Sandbox;
use crate::{Proxy, renewal};

/// Calls to control for credentials that it has not vouched for yet. Renewals and repairs do not wait for these.
const FIRST_CALLS: usize = 128;
/// Such credentials that may wait for a call.
const MOST_UNKNOWN: usize = 16_384;
/// Ports and protocols that one credential is in use for. All who show none to one sandbox count as one.
const MOST_PURPOSES: usize = 1024;

/// Whose grant is wanted.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    /// A token or a capability.
    Presented(&'a str),
    /// The token with this digest, which control says that the caller was given leave by.
    Vouched(Digest),
    Nobody,
}

impl Key<'_> {
    pub fn digest(self, sandbox: &str) -> Digest {
        match self {
            Self::Presented(text) => Digest::of(text.as_bytes()),
            Self::Vouched(digest) => digest,
            // No credential can hold a line break.
            Self::Nobody => Digest::of(&[b"\n", sandbox.as_bytes()].concat()),
        }
    }
}

pub struct Grants {
    entries: RwLock<HashMap<Digest, Vec<Arc<Entry>>>>,
    pub first_calls: Semaphore,
    pub unknown: AtomicUsize,
}

impl Default for Grants {
    fn default() -> Self {
        Self { entries: RwLock::default(), first_calls: Semaphore::new(FIRST_CALLS), unknown: 0.into() }
    }
}

impl Grants {
    pub fn find(&self, credential: &Digest, sandbox: &str, purpose: Purpose) -> Option<Arc<Entry>> {
        self.entries.read().get(credential)?.iter().find(|entry| entry.is_for(sandbox, purpose)).cloned()
    }

    /// Holds even against an answer from control that was already on its way.
    pub fn revoke(&self, token: &Digest) {
        for entry in self.entries.read().get(token).into_iter().flatten() {
            entry.revoked.store(true, Ordering::Release);
            entry.recheck();
            entry.attention.notify_one();
        }
    }

    pub fn renew(&self, token: &Digest) {
        self.entries.read().get(token).into_iter().flatten().for_each(|entry| entry.want(Want::Renewal));
    }

    /// True if it did. `unless` is asked while no request can take the entry up.
    pub fn remove(&self, entry: &Arc<Entry>, unless: impl FnOnce() -> bool) -> bool {
        let mut entries = self.entries.write();
        if unless() {
            return false;
        }
        if let Some(same_credential) = entries.get_mut(&entry.credential) {
            same_credential.retain(|other| !Arc::ptr_eq(other, entry));
            if same_credential.is_empty() {
                entries.remove(&entry.credential);
            }
        }
        GRANTS.dec();
        true
    }
}

impl Proxy {
    /// Makes the entry for a credential that has none. Concurrent callers get the same one, and so share one call.
    pub async fn enrol(self: &Arc<Self>, key: Key<'_>, sandbox: &str, purpose: Purpose) -> Result<Arc<Entry>, Denial> {
        let id = sandbox.parse().map_err(|_| Refusal::bad_request("the sandbox's id is not valid"))?;
        let presented = match key {
            Key::Presented(text) => self.examine(text, &id, purpose).await.map_err(Denial::Rejected)?,
            Key::Vouched(_) | Key::Nobody => None,
        };
        let credential = key.digest(sandbox);
        let mut entries = self.grants.entries.write();
        if let Some(entry) = entries.get(&credential).into_iter().flatten().find(|it| it.is_for(id.as_str(), purpose)) {
            return Ok(entry.clone());
        }
        if self.grants.unknown.load(Ordering::Relaxed) >= MOST_UNKNOWN {
            return Err(Refusal::new(
                Code::OverLimit,
                "unknown_credentials",
                "too many new credentials are being checked",
            )
            .into());
        }
        if GRANTS.get() as usize >= self.settings.max_grants {
            return Err(
                Refusal::new(Code::OverLimit, "max_grants", "too many credentials are in use (--max-grants)").into()
            );
        }
        if entries.get(&credential).is_some_and(|same| same.len() >= MOST_PURPOSES) {
            return Err(
                Refusal::new(Code::OverLimit, "purposes", "one credential is in use on over 1,024 ports").into()
            );
        }
        let (answer, answered) = watch::channel(None);
        let entry = Arc::new(Entry {
            credential,
            presented,
            purpose,
            sandbox: self.sandboxes.watch(&id),
            is_nobodys: matches!(key, Key::Nobody),
            token: OnceLock::new(),
            charge: OnceLock::new(),
            standing: ArcSwap::from_pointee(Standing::Unknown),
            revoked: false.into(),
            used: false.into(),
            wanted: Mutex::new(None),
            attention: Notify::new(),
            signal: Arc::default(),
            answered,
        });
        entries.entry(credential).or_default().push(entry.clone());
        GRANTS.inc();
        self.grants.unknown.fetch_add(1, Ordering::Relaxed);
        self.background.spawn(renewal::keep(self.clone(), entry.clone(), answer));
        Ok(entry)
    }

    /// All that can be refused without troubling control. A capability comes back verified.
    async fn examine(
        &self,
        credential: &str,
        id: &SandboxId,
        purpose: Purpose,
    ) -> Result<Option<Arc<Signed>>, Rejection> {
        if credential.starts_with(TOKEN_PREFIX) {
            return if Secret::has_form(TOKEN_PREFIX, credential.as_bytes()) {
                Ok(None)
            } else {
                Err(Reason::Token.into())
            };
        }
        let signed = self.node.verify(credential).await?;
        let claims = signed.check(&self.node.trust().bundle, now())?.claims();
        if claims.execution.sandbox.id != *id {
            return Err(Reason::Sandbox.into());
        }
        claims.purpose.covers(purpose)?;
        Ok(Some(Arc::new(signed)))
    }
}

pub struct Entry {
    pub credential: Digest,
    /// The capability, if the client presented one and so pinned its execution.
    pub presented: Option<Arc<Signed>>,
    pub purpose: Purpose,
    pub sandbox: Arc<Sandbox>,
    pub is_nobodys: bool,
    pub token: OnceLock<GrantedToken>,
    pub charge: OnceLock<Charge>,
    pub standing: ArcSwap<Standing>,
    pub revoked: AtomicBool,
    /// Since it was last renewed.
    pub used: AtomicBool,
    pub wanted: Mutex<Option<Want>>,
    /// Wakes its keeper.
    pub attention: Notify,
    /// Wakes its streams.
    pub signal: Arc<Signal>,
    /// Whether control answered the last call. Absent before the first.
    answered: watch::Receiver<Option<bool>>,
}

pub enum Standing {
    Unknown,
    Granted(Grant),
    Denied(Rejection),
    /// It was granted, and there is no room to keep that.
    Overdrawn(Overdrawn),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    /// A capability for the route of now, under the authorisation that it has.
    Repair,
    Renewal,
}

impl Entry {
    fn is_for(&self, sandbox: &str, purpose: Purpose) -> bool {
        self.purpose == purpose && self.sandbox.id.as_str() == sandbox
    }

    pub fn is_unknown(&self) -> bool {
        matches!(**self.standing.load(), Standing::Unknown)
    }

    pub fn is_pinned(&self) -> bool {
        self.presented.is_some()
    }

    /// The check of every request. It never extends the grant.
    pub fn admit<T>(&self, trust: &Trust, now: Time, then: impl FnOnce(Pass<'_>) -> T) -> Result<T, Obstacle> {
        let admitted = self.with_grant(trust, now, |grant, facts| {
            // One that was idle at half its life is renewed when it is next used.
            if !self.used.load(Ordering::Relaxed)
                && !self.used.swap(true, Ordering::Relaxed)
                && now >= grant.renews_at()
            {
                self.attention.notify_one();
            }
            grant.admit(self.purpose, facts).map(then)
        });
        admitted.map_err(Obstacle::Rejected)?.unwrap_or(Err(Obstacle::Renew))
    }

    /// The check of a stream that is open, or of a request that is held.
    pub fn sustain(&self, trust: &Trust) -> Result<(), Lapse> {
        let sustained = self.with_grant(trust, now(), |grant, facts| grant.sustain(self.purpose, facts));
        sustained.map_err(Lapse::Rejected)?.unwrap_or(Err(Lapse::Unrenewed))
    }

    /// Has whatever it authorised look at it again.
    pub fn recheck(&self) {
        self.signal.raise();
        self.sandbox.recheck_requests();
    }

    /// Resolves when its streams must end.
    pub async fn lapsed(&self, proxy: &Proxy) {
        let mut changes = self.sandbox.changes();
        while self.sustain(&proxy.node.trust()).is_ok() && changes.changed().await.is_ok() {}
    }

    fn with_grant<T>(
        &self,
        trust: &Trust,
        now: Time,
        check: impl FnOnce(&Grant, Facts<'_>) -> T,
    ) -> Result<Option<T>, Rejection> {
        let facts = |route| Facts { route, bundle: &trust.bundle, policy: &trust.rules.policy, now };
        let (standing, route) = (self.standing.load(), self.sandbox.route());
        let route: Option<&Route> = route.as_deref();
        match &**standing {
            _ if self.revoked.load(Ordering::Acquire) => Err(Reason::Token.into()),
            Standing::Denied(rejection) => Err(*rejection),
            Standing::Granted(grant) => Ok(route.map(|route| check(grant, facts(route)))),
            Standing::Unknown | Standing::Overdrawn(_) => Ok(None),
        }
    }

    fn want(&self, want: Want) {
        let mut wanted = self.wanted.lock();
        *wanted = wanted.max(Some(want));
        self.attention.notify_one();
    }

    /// Waits for one call to control, which may be under way already. False if control did not answer.
    pub async fn resolve(&self, want: Want) -> bool {
        let _timer = HOT.resolve.start_timer();
        let mut answered = self.answered.clone();
        if answered.borrow_and_update().is_some() {
            self.want(want);
        }
        // A keeper that has gone left a denial, or nothing.
        answered.changed().await.is_ok() && *answered.borrow() == Some(true)
            || matches!(**self.standing.load(), Standing::Denied(_))
    }
}
