//! Whether the socket that a bridge hands over leads to the execution in the record.

use serde::{Deserialize, Serialize};

use crate::record::Record;
use crate::{Activation, Sandbox, SandboxId, words};

/// One run of one program. A reused process id, or an `exec`, gives another identity.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    pub boot_id: String,
    pub pid: i32,
    pub start_time: u64,
    pub user: u32,
    pub executable_device: u64,
    pub executable_inode: u64,
}

impl ProcessIdentity {
    /// Whether both are the one process, whatever each runs.
    pub fn started_as(&self, other: &Self) -> bool {
        (&self.boot_id, self.pid, self.start_time) == (&other.boot_id, other.pid, other.start_time)
    }
}

/// The processes that were verified at installation. Every later link must lead to the same ones.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pins {
    pub bridge: ProcessIdentity,
    pub vmm: ProcessIdentity,
}

/// What the processes found must be.
#[derive(Debug, Clone, Copy)]
pub enum Expected<'a> {
    /// A new generation: whichever fit the record.
    Unpinned,
    /// A new generation that names the same executable as its predecessor, whose pins these are.
    Succeeding(&'a Pins),
    /// A new attempt: any bridge that fits, and the same VMM.
    SameVmm(&'a Pins),
    Same(&'a Pins),
}

/// What the bridge stated, and what the kernel says.
#[derive(Debug, Clone)]
pub struct Evidence {
    pub stated_sandbox: SandboxId,
    pub stated_activation: Activation,
    pub found: Pins,
    /// Whether the VMM runs the executable that the record names. `None` if that file cannot be examined.
    pub vmm_is_registered_executable: Option<bool>,
}

words! {
    pub enum Unverified {
        Unreachable = "unreachable",
        Unreadable = "evidence_unreadable",
        Version = "version",
        BridgeUser = "bridge_user",
        BridgeSandbox = "bridge_sandbox",
        BridgeActivation = "bridge_activation",
        BridgeProcess = "bridge_process",
        VmmListener = "vmm_listener",
        VmmSocket = "vmm_socket",
        VmmUser = "vmm_user",
        VmmExecutable = "vmm_executable",
        VmmProcess = "vmm_process",
        GuestSandbox = "guest_sandbox",
        Superseded = "superseded",
    }
}

impl Evidence {
    pub fn verify(self, record: &Record, expected: Expected<'_>) -> Result<Pins, Unverified> {
        let Self { stated_sandbox, stated_activation, found, vmm_is_registered_executable } = self;
        let user = record.endpoint.bridge_user;
        match expected {
            _ if found.bridge.user != user => Err(Unverified::BridgeUser),
            _ if stated_sandbox != record.execution.sandbox.id => Err(Unverified::BridgeSandbox),
            _ if stated_activation != record.execution.activation => Err(Unverified::BridgeActivation),
            _ if found.vmm.user != user => Err(Unverified::VmmUser),
            // Once there is a pin it alone counts, since the installed file may be replaced under a running VMM.
            Expected::Succeeding(pins) if pins.vmm == found.vmm => Ok(found),
            Expected::Unpinned | Expected::Succeeding(_) => match vmm_is_registered_executable {
                Some(true) => Ok(found),
                Some(false) => Err(Unverified::VmmExecutable),
                None => Err(Unverified::Unreadable),
            },
            Expected::Same(pins) if pins.bridge != found.bridge => Err(Unverified::BridgeProcess),
            Expected::Same(pins) | Expected::SameVmm(pins) if pins.vmm != found.vmm => {
                Err(if pins.vmm.started_as(&found.vmm) { Unverified::VmmExecutable } else { Unverified::VmmProcess })
            }
            _ => Ok(found),
        }
    }
}

/// Catches a wrong snapshot. It does not trust the guest, which can only get itself refused.
pub fn verify_guest(last_served: Option<&Sandbox>, record: &Record) -> Result<(), Unverified> {
    match last_served {
        Some(last) if *last != record.execution.sandbox && record.forked_from.as_ref() != Some(&last.id) => {
            Err(Unverified::GuestSandbox)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::record;
    use crate::record::RecordState::Active;

    fn evidence() -> Evidence {
        let process = |pid| ProcessIdentity {
            boot_id: "boot".into(),
            pid,
            start_time: 5,
            user: 1000,
            executable_device: 1,
            executable_inode: 2,
        };
        let execution = record(1, 7, Active).execution;
        Evidence {
            stated_sandbox: execution.sandbox.id,
            stated_activation: execution.activation,
            found: Pins { bridge: process(10), vmm: process(11) },
            vmm_is_registered_executable: Some(true),
        }
    }

    fn verify(expected: Expected<'_>, change: fn(&mut Evidence)) -> Result<(), Unverified> {
        let mut evidence = evidence();
        change(&mut evidence);
        evidence.verify(&record(1, 7, Active), expected).map(drop)
    }

    #[test]
    fn each_piece_of_evidence_is_checked() {
        let pins = evidence().found;
        let same = Expected::Same(&pins);
        assert_eq!(verify(same, |_| ()), Ok(()));
        assert_eq!(verify(same, |e| e.found.bridge.user = 0), Err(Unverified::BridgeUser));
        assert_eq!(verify(same, |e| e.found.vmm.user = 0), Err(Unverified::VmmUser));
        assert_eq!(verify(same, |e| e.stated_sandbox = "x".parse().unwrap()), Err(Unverified::BridgeSandbox));
        assert_eq!(verify(same, |e| e.stated_activation = "x".parse().unwrap()), Err(Unverified::BridgeActivation));
        assert_eq!(verify(same, |e| e.found.bridge.start_time += 1), Err(Unverified::BridgeProcess));
        assert_eq!(verify(same, |e| e.found.vmm.executable_inode += 1), Err(Unverified::VmmExecutable));
        assert_eq!(verify(same, |e| e.vmm_is_registered_executable = Some(false)), Ok(()));
        let first = verify(Expected::Unpinned, |e| e.vmm_is_registered_executable = Some(false));
        assert_eq!(first, Err(Unverified::VmmExecutable));
    }

    #[test]
    fn a_new_attempt_pins_the_bridge_again_and_never_the_vmm() {
        let pins = evidence().found;
        assert_eq!(verify(Expected::SameVmm(&pins), |e| e.found.bridge.pid += 5), Ok(()));
        assert_eq!(verify(Expected::SameVmm(&pins), |e| e.found.vmm.pid += 5), Err(Unverified::VmmProcess));
    }
}
