//! Every decision to admit, refuse, repair or replay. Pure: no I/O, no clock, no async.
//!
//! Start at [`identity`], which says what an execution is. [`grant`] is the proxy's check, and [`admission`] holds
//! netgtw's two. Each check returns a value that only it can make and that the next step demands.

pub mod admission;
pub mod bundle;
pub mod capability;
pub mod exposure;
pub mod grant;
pub mod identity;
pub mod process;
pub mod profile;
pub mod purpose;
pub mod record;
pub mod replay;
pub mod route;
pub mod time;
pub mod verdict;

#[doc(hidden)]
pub mod examples;

pub use bundle::{Bundle, KeyId};
pub use capability::{Capability, Signed};
pub use identity::{Activation, Execution, Name, Sandbox, SandboxId, Substrate, Uid};
pub use profile::{OperatorPolicy, Profile};
pub use purpose::{Access, Protocol, Purpose};
pub use time::Time;
pub use verdict::{Mismatch, Reason, Rejection};

/// A value that is not what its type demands.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not {expected}")]
pub struct Invalid {
    value: String,
    expected: &'static str,
}

impl Invalid {
    pub fn new(value: &str, expected: &'static str) -> Self {
        Self { value: value.chars().take(80).collect(), expected }
    }
}

/// Defines an enum of plain words, spelled the same in JSON, on the command line and in metrics.
// Each word is a `tt`, since utoipa does not see a `literal` and would document the variant's name.
#[macro_export]
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$each:meta])* $variant:ident = $word:tt,)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let found = Self::ALL.iter().find(|word| word.as_str().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| $crate::Invalid::new(text, concat!("one of:" $(, " ", $word)+)))
            }
        }
    };
}

/// Defines a cheaply cloned string that always passes `$clean`, which may also tidy it.
#[macro_export]
macro_rules! text {
    ($(#[$meta:meta])* pub struct $name:ident: $expected:literal, $clean:expr) => {
        $(#[$meta])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        #[serde(try_from = "String")]
        #[schema(value_type = String)]
        pub struct $name(std::sync::Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let clean: fn(&str) -> Option<String> = $clean;
                clean(text.trim()).map(|text| Self(text.into())).ok_or_else(|| $crate::Invalid::new(text, $expected))
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::Invalid;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, f)
            }
        }
    };
}
