//! What every Hatchway server shares: settings, state files, mutual TLS, joining, following the feed, and telemetry.
//!
//! A proxy or a worker starts at [`Node`], which joins control and keeps its keys, rules and certificate fresh.

pub mod crowd;
mod feed;
pub mod files;
pub mod identity;
pub mod listen;
pub mod memory;
pub mod metrics;
pub mod per_thread;
mod receiver;
pub mod settings;
pub mod telemetry;
mod trust;

pub use receiver::{Node, ReceiverSettings};
pub use trust::Trust;
