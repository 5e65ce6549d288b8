//! The types that Hatchway's parts and clients exchange, its error codes and its header names.
//!
//! [`sandbox`], [`execution`] and [`token`] are what users and orchestrators send to control, and [`operator`] what
//! operators do. [`internal`] passes only between control and the proxies and workers.

pub mod error;
pub mod event;
pub mod execution;
pub mod guest;
pub mod headers;
pub mod internal;
pub mod operator;
pub mod peer;
pub mod sandbox;
pub mod secret;
pub mod token;
pub mod webhook;

use hatchway_policy::Time;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use error::{Code, Problem};
pub use secret::{Digest, Secret};

/// The wall clock, as `hatchway_policy` takes it.
pub fn now() -> Time {
    std::time::SystemTime::now().into()
}

/// Part of a list.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass this as `after` for the rest. Absent on the last page.
    pub next: Option<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the page before.
    pub after: Option<String>,
    /// 100 if absent, and 1,000 at most.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<u32>,
}
