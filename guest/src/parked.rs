//! The streams that are parked. They live on in a snapshot, with the app's sockets.

use std::collections::HashMap;

use hatchway_policy::Purpose;
use hatchway_tunnel::open::{GuestAnswer, Incoming, Open, Resume, TunnelId};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::link::Seat;

#[derive(Default)]
pub struct Parked(Mutex<HashMap<TunnelId, Waiting>>);

struct Waiting {
    purpose: Purpose,
    account: Resume,
    claim: oneshot::Sender<Claim>,
}

/// A new tunnel for a parked stream.
pub struct Claim {
    pub call: Incoming,
    pub id: TunnelId,
    pub peer_backlog: usize,
    pub seat: Seat,
}

impl Parked {
    /// The receiver fails if the stream is to be reset.
    pub fn park(&self, purpose: Purpose, account: Resume) -> oneshot::Receiver<Claim> {
        let (claim, claimed) = oneshot::channel();
        self.0.lock().insert(account.park, Waiting { purpose, account, claim });
        claimed
    }

    /// Splices only if the id, the port and the protocol match, and each end has taken all that the other sent.
    pub fn claim(&self, call: Incoming, open: Open, resume: Resume, seat: Seat) {
        let waiting = self.0.lock().remove(&resume.park);
        match waiting.filter(|waiting| waiting.purpose == open.purpose && waiting.account.matches(&resume)) {
            Some(waiting) => {
                if let Err(claim) = waiting.claim.send(Claim { call, id: open.id, peer_backlog: resume.backlog, seat })
                {
                    claim.call.answer(&GuestAnswer::NoSuchPark);
                }
            }
            None => call.answer(&GuestAnswer::NoSuchPark),
        }
    }

    pub fn ids(&self) -> Vec<TunnelId> {
        self.0.lock().keys().copied().collect()
    }

    pub fn reset(&self, ids: &[TunnelId]) {
        let mut parked = self.0.lock();
        for id in ids {
            parked.remove(id);
        }
    }
}
