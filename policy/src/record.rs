//! What control tells a worker about an execution, and the order that the worker keeps those updates in.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Execution, Profile, SandboxId};

/// Variables for every process that the guest starts.
pub type Environment = BTreeMap<String, String>;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    /// The feed position that this version was written at.
    pub serial: u64,
    pub execution: Execution,
    pub state: RecordState,
    pub profile: Profile,
    pub endpoint: Endpoint,
    pub environment: Environment,
    pub forked_from: Option<SandboxId>,
    pub drain: DrainTimes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DrainTimes {
    /// How long a request may go on waiting for its response before it is parked.
    pub grace: Duration,
    /// How long the drain may take in all.
    pub deadline: Duration,
    /// How long parked streams wait to be resumed.
    pub hold: Duration,
}

/// Moves only forwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordState {
    Active,
    Draining,
    Retired,
}

/// Where the worker finds the execution, and what it must find there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Endpoint {
    /// The absolute path of the bridge's Unix socket.
    pub bridge_socket: String,
    /// The user id that the bridge and the VMM run as.
    pub bridge_user: u32,
    /// The absolute path of the VMM's executable.
    pub vmm_executable: String,
}

/// All that a worker knows of one sandbox.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slot {
    pub record: Option<Record>,
    /// The highest generation heard of. No lower one can be installed.
    pub floor: u64,
}

/// What an update asks of the worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// It is old, or a repeat.
    Nothing,
    /// It ends a generation that was never installed here, and affects no other.
    Bar,
    /// A new generation: verify it, pin it, and cancel the leases of the one before.
    Install,
    /// A new attempt: pin the bridge again, and keep the streams.
    Reattempt,
    /// A new profile.
    Amend,
    Drain,
    Retire,
}

impl Slot {
    /// The slot after `update`, and what it takes to get there.
    pub fn after(&self, update: &Record) -> (Self, Change) {
        let generation = update.execution.generation;
        let change = match &self.record {
            Some(held) if held.execution.generation == generation => match update.state {
                _ if update.serial <= held.serial || update.state < held.state => Change::Nothing,
                RecordState::Active if update.execution.attempt != held.execution.attempt => Change::Reattempt,
                RecordState::Active => Change::Amend,
                RecordState::Draining => Change::Drain,
                RecordState::Retired => Change::Retire,
            },
            _ if generation <= self.floor => Change::Nothing,
            _ if update.state == RecordState::Active => Change::Install,
            _ => Change::Bar,
        };
        let record = match change {
            Change::Nothing | Change::Bar => self.record.clone(),
            _ => Some(update.clone()),
        };
        (Self { record, floor: self.floor.max(generation) }, change)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::RecordState::{Active, Draining, Retired};
    use super::*;
    use crate::examples::record;

    fn after(updates: &[Record]) -> Slot {
        updates.iter().fold(Slot::default(), |slot, update| slot.after(update).0)
    }

    proptest! {
        #[test]
        fn any_order_of_updates_ends_at_the_newest(
            updates in Just(vec![
                record(1, 7, Active), record(2, 7, Draining), record(3, 8, Active), record(4, 7, Retired),
                record(5, 8, Draining), record(6, 9, Active), record(6, 9, Active), record(7, 8, Retired),
            ]).prop_shuffle()
        ) {
            prop_assert_eq!(after(&updates).record, Some(record(6, 9, Active)));
        }
    }

    #[test]
    fn a_retirement_that_arrives_first_still_holds() {
        assert_eq!(after(&[record(2, 7, Retired), record(1, 7, Active)]).record, None);
    }

    #[test]
    fn retiring_a_generation_affects_no_other() {
        let slot = after(&[record(1, 7, Active), record(2, 8, Retired), record(3, 6, Retired)]);
        assert_eq!(slot.record, Some(record(1, 7, Active)));
    }

    #[test]
    fn a_retired_execution_never_comes_back() {
        let slot = after(&[record(1, 7, Active), record(2, 7, Retired)]);
        assert_eq!(slot.after(&record(3, 7, Active)).1, Change::Nothing);
    }
}
