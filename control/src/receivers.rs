//! Proxies and workers: joining, renewing, reporting in, and being revoked.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::event::EventKind;
use hatchway_api::internal::{Certified, JoinRequest};
use hatchway_api::operator::{Receiver, Report};
use hatchway_api::peer::{Peer, ReceiverRole};
use hatchway_api::secret::JOIN_PREFIX;
use hatchway_api::{Code, Secret, now};
use hatchway_policy::route::State;
use hatchway_policy::{Name, Time};

use crate::Control;
use crate::auth::Member;
use crate::failure::{Outcome, bad_request, conflict, fail, not_found};
use crate::store::{Happening, ReceiverRow, Tx};

/// Three polls of the feed.
const CONNECTED_FOR: Duration = Duration::from_secs(15);
/// A report that says nothing new is saved no more often than this.
const SAVED_EVERY: Duration = Duration::from_secs(2);

impl ReceiverRow {
    pub fn is_connected(&self) -> bool {
        now() < self.last_seen + CONNECTED_FOR
    }

    /// Connected, or not heard from only because control itself has just started.
    pub fn is_expected(&self, started: Time) -> bool {
        now() < self.last_seen.max(started) + CONNECTED_FOR
    }

    pub fn view(self) -> Receiver {
        let connected = self.is_connected();
        let Self { peer: Peer { name, role, .. }, certificate_expires, last_seen, report, pod, .. } = self;
        Receiver { name, role, connected, last_seen, certificate_expires, report, pod }
    }
}

impl Control {
    pub async fn join(&self, request: JoinRequest) -> Outcome<Certified> {
        let JoinRequest { token, role, name, request } = request;
        let is_pods = !token.expose().starts_with(JOIN_PREFIX);
        let pod = if is_pods { Some(self.pods.vouch(&token, role, &name).await?) } else { None };
        let mut tx = self.store.write().await?;
        let is_for_this_name = is_pods || check_join_token(&mut tx, &token, role, &name).await?;
        if let Some(before) = tx.receiver(&name).await? {
            // Otherwise any holder of a fleet's token could take over a worker, and its sandboxes' traffic.
            if !is_for_this_name || before.peer.role != role {
                return Err(conflict(format!("the name {name} is taken; revoke it, or use a join token made for it")));
            }
            bar(&mut tx, &before).await?;
        }
        let peer = Peer { id: tx.next_position(), name, role };
        let certified = self.certify(&peer, &request)?;
        tx.note(peer.name.as_str(), Happening::new(EventKind::ReceiverJoined).about(role)).await?;
        let (certificate_expires, report) = (certified.expires, Report::default());
        tx.put_receiver(&ReceiverRow { peer, certificate_expires, last_seen: now(), report, lost: false, pod }).await?;
        tx.commit().await?;
        Ok(certified)
    }

    pub async fn renew(&self, peer: &Peer, request: &str) -> Outcome<Certified> {
        let certified = self.certify(peer, request)?;
        let mut tx = self.store.write().await?;
        let Member(row) = Member::load(&mut tx, peer).await?;
        tx.put_receiver(&ReceiverRow { certificate_expires: row.certificate_expires.max(certified.expires), ..row })
            .await?;
        tx.commit().await?;
        Ok(certified)
    }

    fn certify(&self, peer: &Peer, request: &str) -> Outcome<Certified> {
        let certified = self.authority.certify(peer, request, self.settings.certificate_life);
        certified.map_err(|error| bad_request(error.to_string()))
    }

    /// Notes that a receiver has asked for the feed.
    pub async fn hear(&self, known: &ReceiverRow, report: Report) -> Outcome<()> {
        let new_bundle = report.bundle_serial != known.report.bundle_serial;
        if !new_bundle && report.address == known.report.address && now() < known.last_seen + SAVED_EVERY {
            return Ok(());
        }
        let Peer { id, name, .. } = &known.peer;
        let mut tx = self.store.write().await?;
        let Member(row) = Member::load(&mut tx, &known.peer).await?;
        if row.lost {
            tx.note(name.as_str(), Happening::new(EventKind::WorkerBack).about(name)).await?;
        }
        if let Some(address) = report.address.as_ref().filter(|_| report.address != row.report.address) {
            for mut sandbox in tx.sandboxes_on(name).await? {
                if let Some(launch) = &mut sandbox.current {
                    (launch.placement.address, launch.placement.receiver) = (address.clone(), *id);
                }
                sandbox.reroute(&mut tx).await?;
            }
        }
        tx.put_receiver(&ReceiverRow { last_seen: now(), report, lost: false, ..row }).await?;
        tx.commit().await?;
        if new_bundle {
            self.sweep.notify_one();
        }
        Ok(())
    }

    /// A worker's sandboxes are left paused, so that a request has them woken elsewhere.
    pub async fn revoke_receiver(&self, actor: &str, name: &Name) -> Outcome<()> {
        let mut tx = self.store.write().await?;
        let row = tx.receiver(name).await?.ok_or_else(|| not_found(format_args!("receiver {name}")))?;
        bar(&mut tx, &row).await?;
        tx.remove_receiver(name).await?;
        tx.remove_join_tokens_for(name).await?;
        for mut sandbox in tx.sandboxes_on(name).await? {
            sandbox.retire(&mut tx, actor, State::Paused).await?;
        }
        tx.note(actor, Happening::new(EventKind::ReceiverRevoked).about(name)).await?;
        Ok(tx.commit().await?)
    }
}

/// Has the workers refuse a proxy's certificates. A worker needs no entry: routes name the one id that may serve them.
async fn bar(tx: &mut Tx<'_>, row: &ReceiverRow) -> Result<()> {
    if row.peer.role != ReceiverRole::Proxy {
        return Ok(());
    }
    tx.change_rules(|rules| {
        rules.revoked_receivers.retain(|(_, expires)| now() < *expires + Duration::from_secs(3600));
        rules.revoked_receivers.push((row.peer.id, row.certificate_expires));
    })
    .await
}

/// True if it was made for this name alone.
async fn check_join_token(tx: &mut Tx<'_>, token: &Secret, role: ReceiverRole, name: &Name) -> Outcome<bool> {
    let token = match tx.join_token(token.digest()).await? {
        Some(token) if token.expires > now() && tx.api_key_by_id(&token.api_key).await?.is_some() => token,
        _ => return Err(fail(Code::Unauthorized, "the join token is unknown or has expired; make another")),
    };
    if token.role != role || token.name.as_ref().is_some_and(|only| only != name) {
        return Err(fail(Code::Forbidden, format!("the join token is not for a {role} named {name}")));
    }
    Ok(token.name.is_some())
}
