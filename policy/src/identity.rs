//! What a sandbox and an execution are, and the comparator.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Mismatch, Reason, Rejection, text};

/// One incarnation of a sandbox. Its owner and its addresses are not part of it: an address only locates.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Execution {
    pub sandbox: Sandbox,
    /// Rises with each start, resume, move and restart, and is never reused.
    pub generation: u64,
    /// The netgtw it is placed on.
    pub worker: Name,
    pub substrate: Substrate,
    pub activation: Activation,
    /// Rises when the set-up around an unchanged VMM is repeated.
    pub attempt: u32,
}

impl Execution {
    /// The comparator: may traffic meant for `self` go to `installed`?
    pub fn compare(&self, installed: &Self) -> Result<(), Rejection> {
        // Destructured, so that a new field cannot be left out.
        let Self { sandbox, generation, worker, substrate, activation, attempt } = self;
        let mismatch = if *sandbox != installed.sandbox {
            return Err(Reason::Sandbox.into());
        } else if *generation != installed.generation {
            Mismatch::Generation
        } else if *worker != installed.worker {
            Mismatch::Worker
        } else if *substrate != installed.substrate {
            Mismatch::Substrate
        } else if *activation != installed.activation {
            Mismatch::Activation
        } else if *attempt != installed.attempt {
            Mismatch::Attempt
        } else {
            return Ok(());
        };
        Err(mismatch.into())
    }

    /// Orders the executions of one sandbox.
    pub fn age(&self) -> (u64, u32) {
        (self.generation, self.attempt)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[schema(as = SandboxIdentity)]
pub struct Sandbox {
    pub tenant: Name,
    pub id: SandboxId,
    pub uid: Uid,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Substrate {
    Firecracker,
    Process,
    Kubernetes { pod_uid: Uid },
}

text! {
    /// A lower-case DNS label of at most 50 characters.
    pub struct SandboxId: "a sandbox id (up to 50 letters, digits and inner hyphens)", |text| label(text, 50)
}

text! {
    /// The name of a tenant, a worker or a proxy: a lower-case DNS label.
    pub struct Name: "a name (up to 63 letters, digits and inner hyphens)", |text| label(text, 63)
}

text! {
    /// Given at random when a thing is made, so that a reused name inherits nothing.
    pub struct Uid: "an id (up to 63 letters, digits and inner hyphens)", |text| label(text, 63)
}

text! {
    /// Names one launch of a VMM.
    pub struct Activation: "an activation (1 to 128 visible ASCII characters)", |text| {
        ((1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())).then(|| text.to_owned())
    }
}

/// Whether `text` is a DNS label of at most `limit` characters, in either case.
pub fn is_label(text: &str, limit: usize) -> bool {
    (1..=limit).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

fn label(text: &str, limit: usize) -> Option<String> {
    is_label(text, limit).then(|| text.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{execution, one_field_wrong};

    #[test]
    fn comparator_names_the_field_that_differs_in_either_direction() {
        let installed = execution(7);
        assert_eq!(installed.compare(&execution(7)), Ok(()));
        for (other, rejection) in one_field_wrong(&installed) {
            assert_eq!(other.compare(&installed), Err(rejection));
            assert_eq!(installed.compare(&other), Err(rejection));
        }
    }

    #[test]
    fn ids_are_tidied_or_refused() {
        assert_eq!(" Web-1\r\n".parse::<SandboxId>().unwrap().as_str(), "web-1");
        for bad in ["", "-a", "a-", "a.b", "a/b", "é", &"a".repeat(51)] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad}");
        }
    }
}
