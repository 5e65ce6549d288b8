//! Answers a receiver's poll for changes.

use std::time::Duration;

use hatchway_api::internal::{Feed, FeedRequest};
use hatchway_api::now;
use hatchway_api::peer::ReceiverRole;

use crate::Control;
use crate::auth::Member;
use crate::failure::Outcome;
use crate::store::{Audience, Db};

const POLL_WAIT: Duration = Duration::from_secs(5);

impl Control {
    /// A worker is given only its own records.
    pub async fn feed(&self, Member(receiver): Member, request: FeedRequest) -> Outcome<Feed> {
        self.hear(&receiver, request.report).await?;
        let audience = match receiver.peer.role {
            ReceiverRole::Proxy => Audience::Proxies,
            ReceiverRole::Netgtw => Audience::Worker(&receiver.peer.name),
        };
        let (entries, position) = match request.after {
            None => {
                let mut db = self.store.read().await?;
                // A worker needs all its records. A proxy that has just started holds nothing that could be stale.
                let position = if receiver.peer.role == ReceiverRole::Proxy { db.position().await? } else { 0 };
                (db.changes(Audience::All, 0).await?.0, position)
            }
            Some(after) => {
                let look = |mut db: Db| async move {
                    Ok(Some(db.changes(audience, after).await?).filter(|(entries, _)| !entries.is_empty()))
                };
                let topics = [audience, Audience::All].map(Audience::topic);
                let found = self.store.wait_for([&topics[0], &topics[1]], POLL_WAIT, look).await?;
                found.unwrap_or((Vec::new(), after))
            }
        };
        Ok(Feed { position, clock: now(), entries })
    }
}
