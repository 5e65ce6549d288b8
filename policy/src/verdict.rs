//! Why a request or a tunnel was not admitted.

use serde::{Deserialize, Serialize};

use crate::words;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rejection {
    /// The right sandbox, but not this execution now. The only rejection that leads to repair.
    RefreshRoute(Mismatch),
    /// The capability's key was revoked. A token holder can get another capability.
    KeyRevoked,
    /// Final.
    Deny(Reason),
}

impl Rejection {
    pub fn verdict(self) -> &'static str {
        match self {
            Self::RefreshRoute(_) => "refresh_route",
            Self::KeyRevoked | Self::Deny(_) => "deny",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::RefreshRoute(mismatch) => mismatch.as_str(),
            Self::KeyRevoked => "key_revoked",
            Self::Deny(reason) => reason.as_str(),
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::RefreshRoute(_) => "the capability names an execution that is no longer current; get a new one",
            Self::KeyRevoked => "the capability was signed with a key that has been revoked",
            Self::Deny(reason) => reason.explanation(),
        }
    }
}

words! {
    /// How the selected execution differs from the installed one.
    pub enum Mismatch {
        Generation = "generation",
        Worker = "worker",
        Substrate = "substrate",
        Activation = "activation",
        Attempt = "attempt",
        Draining = "draining",
        Retired = "retired",
        Absent = "absent",
    }
}

words! {
    /// The cause of a final refusal.
    pub enum Reason {
        NoCredential = "no_credential",
        Token = "token",
        Gone = "gone",
        Malformed = "malformed",
        UnknownKey = "unknown_key",
        Signature = "signature",
        Expired = "expired",
        NotYetValid = "not_yet_valid",
        Lifetime = "lifetime",
        Sandbox = "sandbox",
        Purpose = "purpose",
        Port = "port",
        Protocol = "protocol",
        Access = "access",
        Profile = "profile",
        OperatorPolicy = "operator_policy",
        Origin = "origin",
        WideLink = "wide_link",
    }
}

impl Reason {
    /// Whether the credential itself is bad, as opposed to good for something else.
    pub fn is_bad_credential(self) -> bool {
        use Reason::*;
        matches!(
            self,
            NoCredential | Token | Gone | Malformed | UnknownKey | Signature | Expired | NotYetValid | Lifetime
        )
    }

    /// For the caller. It says nothing of whether a sandbox exists.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NoCredential => {
                "this needs a link from whoever owns the sandbox, or a token in the header Hatchway-Token"
            }
            Self::Token => "the token is unknown or was revoked",
            Self::Gone => "the token's sandbox was not found, since it has been deleted",
            Self::Origin => "the request comes from a site that the sandbox does not list",
            Self::WideLink => "a link's token must be for one port and nothing else; make it with `hatchway url`",
            Self::Malformed => "the credential is neither a token nor a capability",
            Self::UnknownKey => "the capability was signed with an unknown key",
            Self::Signature => "the capability's signature is wrong",
            Self::Expired => "the credential has expired",
            Self::NotYetValid => "the capability was issued in the future",
            Self::Lifetime => "the capability claims to live over two minutes",
            Self::Sandbox => "the credential is for another sandbox",
            Self::Purpose => "the credential is for another purpose",
            Self::Port => "the credential is for another port",
            Self::Protocol => "the credential is for another protocol",
            Self::Access => "the credential does not allow this operation",
            Self::Profile => "the sandbox does not open this port for this protocol",
            Self::OperatorPolicy => "the operator forbids this port or protocol",
        }
    }
}

impl From<Reason> for Rejection {
    fn from(reason: Reason) -> Self {
        Self::Deny(reason)
    }
}

impl From<Mismatch> for Rejection {
    fn from(mismatch: Mismatch) -> Self {
        Self::RefreshRoute(mismatch)
    }
}
