//! netgtw's two checks of a tunnel. Both use local state only.

use crate::capability::Valid;
use crate::record::{Record, RecordState, Slot};
use crate::{Execution, Mismatch, OperatorPolicy, Profile, Purpose, Reason, Rejection, SandboxId};

impl Slot {
    /// The manager's check: the capability's whole identity against the persisted record of `sandbox`.
    pub fn admit<'a>(&self, sandbox: &SandboxId, capability: Valid<'a>) -> Result<Selected<'a>, Rejection> {
        let selected = &capability.claims().execution;
        if selected.sandbox.id != *sandbox {
            return Err(Reason::Sandbox.into());
        }
        let record = self.record.as_ref().ok_or(Mismatch::Absent)?;
        selected.compare(&record.execution)?;
        accepting(record.state)?;
        Ok(Selected(capability))
    }
}

/// A capability that the manager has admitted.
#[derive(Debug, Clone, Copy)]
pub struct Selected<'a>(Valid<'a>);

/// What a gateway knows of the execution that its link leads to.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ActivationState {
    pub execution: Execution,
    pub state: RecordState,
    pub profile: Profile,
}

impl ActivationState {
    /// The gateway's check: the identity again, then the purpose against the capability and the profile.
    pub fn admit(&self, selected: Selected<'_>, asked: Purpose, policy: &OperatorPolicy) -> Result<Permit, Rejection> {
        let claims = selected.0.claims();
        // Purpose first: a final refusal must not be hidden behind one that invites repair.
        claims.purpose.covers(asked)?;
        claims.execution.compare(&self.execution)?;
        accepting(self.state)?;
        self.profile.allows(policy, asked)?;
        Ok(Permit { purpose: asked })
    }
}

impl From<&Record> for ActivationState {
    fn from(record: &Record) -> Self {
        Self { execution: record.execution.clone(), state: record.state, profile: record.profile.clone() }
    }
}

/// Leave to open one stream in the guest. Only [`ActivationState::admit`] makes one.
#[derive(Debug)]
pub struct Permit {
    purpose: Purpose,
}

impl Permit {
    pub fn into_purpose(self) -> Purpose {
        self.purpose
    }
}

fn accepting(state: RecordState) -> Result<(), Mismatch> {
    match state {
        RecordState::Active => Ok(()),
        RecordState::Draining => Err(Mismatch::Draining),
        RecordState::Retired => Err(Mismatch::Retired),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{bundle, execution, http, now, one_field_wrong, record, signed};

    fn check(manager: Option<Record>, gateway: &ActivationState) -> Result<(), (&'static str, Rejection)> {
        let signed = signed(execution(7), http(80));
        let slot = Slot { record: manager, floor: 7 };
        let valid = signed.check(&bundle(), now()).unwrap();
        let selected = slot.admit(&execution(7).sandbox.id, valid).map_err(|why| ("manager", why))?;
        gateway.admit(selected, http(80), &OperatorPolicy::default()).map(drop).map_err(|why| ("gateway", why))
    }

    #[test]
    fn manager_and_gateway_each_refuse_when_only_their_own_state_differs() {
        let good = record(1, 7, RecordState::Active);
        let mut wrong: Vec<_> = one_field_wrong(&good.execution)
            .into_iter()
            .map(|(execution, rejection)| (Record { execution, ..good.clone() }, rejection))
            .collect();
        wrong.push((record(1, 7, RecordState::Draining), Mismatch::Draining.into()));
        wrong.push((record(1, 7, RecordState::Retired), Mismatch::Retired.into()));

        assert_eq!(check(Some(good.clone()), &(&good).into()), Ok(()));
        assert_eq!(check(None, &(&good).into()), Err(("manager", Mismatch::Absent.into())));
        for (wrong, rejection) in wrong {
            assert_eq!(check(Some(wrong.clone()), &(&good).into()), Err(("manager", rejection)));
            assert_eq!(check(Some(good.clone()), &(&wrong).into()), Err(("gateway", rejection)));
        }
        let closed = ActivationState { profile: Profile(Some(Vec::new())), ..(&good).into() };
        assert_eq!(check(Some(good), &closed), Err(("gateway", Reason::Profile.into())));
    }
}
