//! Typed calls to Hatchway's control service and to sandboxes, and the signature on control's webhook.
//!
//! Start at [`Client`], which has one method for each call of control's API. [`Sandbox`] runs commands and copies files.

mod calls;
mod copy;
pub mod exec;
pub mod sandbox;
pub mod transport;
pub mod webhook;
pub mod websocket;

pub use calls::Client;
pub use sandbox::{Proxies, Sandbox};
pub use transport::{Error, Transport};
