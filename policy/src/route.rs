//! Where a sandbox is now, as control tells the proxies.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exposure::Exposure;
use crate::{Execution, Profile, Sandbox, Time, words};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    /// The feed position that this route was read or written at.
    pub position: u64,
    pub sandbox: Sandbox,
    pub state: State,
    /// The execution that is running or draining.
    pub placement: Option<Placement>,
    pub profile: Profile,
    pub exposure: Exposure,
    pub wake: Wake,
    /// Until when a successor is expected, after a drain.
    pub hold_until: Time,
    #[serde(with = "humantime_serde")]
    pub idle: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub execution: Execution,
    /// The worker's `host:port`.
    pub address: String,
    /// The id in the worker's certificate.
    pub receiver: u64,
}

words! {
    pub enum State {
        /// No execution has been registered yet.
        Created = "created",
        Running = "running",
        Draining = "draining",
        /// Retired, and may be woken.
        Paused = "paused",
        Stopped = "stopped",
        Deleted = "deleted",
    }
}

words! {
    /// Which authorised requests wake a paused sandbox.
    #[derive(Default)]
    pub enum Wake {
        #[default]
        Any = "any",
        Navigation = "navigation",
        Never = "never",
    }
}

/// What to do with an authorised request while there is no execution to send it to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Hold,
    HoldAndWake,
    Refuse,
}

impl Route {
    /// Whether `self` may take the place of `cached`. No write installs an older route.
    pub fn supersedes(&self, cached: &Self) -> bool {
        self.position > cached.position
    }

    /// The execution that takes new requests.
    pub fn running(&self) -> Option<&Placement> {
        self.placement.as_ref().filter(|_| self.state == State::Running)
    }

    /// Whether `execution` is still the one that is running or draining, whatever its attempt.
    pub fn still_leads_to(&self, execution: &Execution) -> bool {
        self.placement.as_ref().is_some_and(|placed| placed.execution.generation == execution.generation)
    }

    pub fn waiting(&self, navigation: bool, now: Time) -> Waiting {
        match self.state {
            State::Created | State::Running | State::Draining => Waiting::Hold,
            State::Paused if self.wake == Wake::Any || (self.wake == Wake::Navigation && navigation) => {
                Waiting::HoldAndWake
            }
            // A move may retire the predecessor before it registers the successor.
            State::Paused if now < self.hold_until => Waiting::Hold,
            State::Paused | State::Stopped | State::Deleted => Waiting::Refuse,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{now, route};

    #[test]
    fn the_sandbox_chooses_what_wakes_it() {
        let paused = |wake| Route { state: State::Paused, placement: None, wake, ..route(1, 7) };
        assert_eq!(paused(Wake::Any).waiting(false, now()), Waiting::HoldAndWake);
        assert_eq!(paused(Wake::Navigation).waiting(true, now()), Waiting::HoldAndWake);
        assert_eq!(paused(Wake::Navigation).waiting(false, now()), Waiting::Refuse);
        assert_eq!(paused(Wake::Never).waiting(true, now()), Waiting::Refuse);
        let moving = Route { hold_until: now() + Duration::from_secs(1), ..paused(Wake::Never) };
        assert_eq!(moving.waiting(false, now()), Waiting::Hold);
    }
}
