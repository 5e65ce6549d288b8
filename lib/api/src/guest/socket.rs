//! The text messages of the terminal and watch WebSockets. A terminal's input and output are binary messages.

use serde::{Deserialize, Serialize};

use super::files::Change;
use super::process::{Program, Size};

/// Offered beside a token, and chosen by the proxy, since a browser demands that one be chosen.
pub const PROTOCOL: &str = "hatchway";
/// Followed by a token.
pub const TOKEN_PROTOCOL: &str = "hatchway.token.";
pub const LARGEST_MESSAGE: usize = 1 << 20;

/// The upgrade itself does nothing. The first message is a `start`, an `attach` or a `watch`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Ask {
    Start {
        /// The user's login shell, if it has no `cmd`.
        #[serde(flatten)]
        program: Program,
        #[serde(flatten)]
        size: Size,
        #[serde(default)]
        user: String,
        #[serde(default)]
        paced: bool,
    },
    Attach {
        id: String,
        #[serde(default)]
        offset: u64,
        #[serde(default)]
        paced: bool,
    },
    Resize(Size),
    Signal {
        signal: i32,
    },
    Watch {
        path: String,
        #[serde(default)]
        recursive: bool,
        #[serde(default)]
        user: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Tell {
    /// The output that follows begins at `offset`.
    Attached {
        id: String,
        pid: u32,
        offset: u64,
    },
    /// From the proxy: the path to the terminal was lost and made again. Input of that moment may have been lost.
    Reattached {
        generation: u64,
        offset: u64,
    },
    /// So much output is no longer kept. It counts towards the offset.
    Skipped {
        bytes: u64,
    },
    Exit {
        code: i32,
    },
    /// The sandbox has no such terminal, as after a restart.
    Gone,
    Watching,
    Changed {
        change: Change,
        path: String,
    },
    /// Changes may have been missed.
    Rescan,
    Error {
        code: String,
        message: String,
    },
}

impl Tell {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Exit { .. } | Self::Gone | Self::Error { .. })
    }
}

pub fn text(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("plain data serialises")
}
