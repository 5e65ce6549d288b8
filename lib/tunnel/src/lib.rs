//! Tunnels: streams that share a socket. Each carries one connection's bytes, and can be parked and resumed under it.
//!
//! Start at [`stream`], the end of a tunnel that all three hops hold. [`relay`] moves bytes between two of them and
//! [`splice`] between one and a socket. [`open`] has the messages, and [`connection`] moves the [`frame`]s beneath them.

pub mod alarm;
pub mod coalesce;
pub mod connection;
pub mod frame;
pub mod hello;
mod inbox;
pub mod memory;
pub mod open;
mod outbox;
pub mod pipe;
mod pulse;
pub mod read_ahead;
pub mod relay;
pub mod signal;
pub mod socket;
pub mod splice;
pub mod stream;
pub mod unix;
mod wire;

pub use stream::{Credit, Ending, Stream};
pub use wire::Wire;

/// Opens every connection between parts. Messages within one version only gain optional fields.
pub const VERSION: u32 = 1;

/// How many bytes one hop may send on a tunnel before the next has passed them on.
pub const WINDOW: usize = 256 * 1024;

/// The most that an end holds for a socket that is not reading: its own window and the gateway's.
pub const MAX_BACKLOG: usize = 2 * WINDOW;

/// The largest frame, and the most that is read from a socket at once.
pub const CHUNK: usize = 64 * 1024;

/// For TLS beneath tunnels, so that all that has been gathered goes in one write.
pub const TLS_BUFFER: usize = 2 * CHUNK;

/// From this size on, a copy costs more than the system call or the allocation that it saves.
const BULK: usize = CHUNK / 2;

/// Tunnels on one connection.
pub const MAX_TUNNELS: usize = 4096;

/// Why a tunnel or a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the peer sent a message that cannot be read")]
    Garbled,
    #[error("the peer does not speak version {VERSION} of the tunnel protocol")]
    Version,
    #[error("the peer sent more than two windows while parking")]
    Overflow,
    #[error(transparent)]
    Overdrawn(#[from] memory::Overdrawn),
    #[error("the peer has stopped reading or answering")]
    Silent,
    #[error("the tunnel was reset")]
    Reset,
    #[error("the connection has ended")]
    Lost,
}
