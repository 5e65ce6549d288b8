//! Typed calls to Hatchway's control service, and the signature on its webhook.
//!
//! Start at [`Client`], which has one method for each call of the public API.

mod calls;
pub mod transport;
pub mod webhook;

pub use calls::Client;
pub use transport::{Error, Transport};
