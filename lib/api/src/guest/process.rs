//! The messages of `process.Process`.

use hatchway_policy::record::Environment;
use serde::{Deserialize, Serialize};

use super::rpc::{Data, Empty};

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Environment,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub process: Program,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Whether it has a standard input. It has, if absent.
    pub stdin: Option<bool>,
    /// Hatchway's own: the process waits for this reader however long it stops, as for a pipe.
    pub paced: bool,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// The request of `Connect` and of `CloseStdin`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selected {
    pub process: Selector,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(Data),
    Pty(Data),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start(Selected),
    Data { input: Input },
    Keepalive(Empty),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    pub signal: Signal,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Signal {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
    #[serde(untagged)]
    Number(i32),
}

impl Signal {
    pub fn number(self) -> i32 {
        match self {
            Self::Terminate => 15,
            Self::Kill => 9,
            Self::Number(number) => number,
        }
    }
}

/// One message of the answer to `Start` or `Connect`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Progress {
    pub event: Event,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Start { pid: u32 },
    Data(Output),
    End(End),
    Keepalive(Empty),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(Data),
    Stderr(Data),
    Pty(Data),
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// -1 if a signal ended it.
    pub exit_code: i32,
    pub exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Hatchway's own: that signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
}

impl End {
    /// As a shell reports it.
    pub fn shell_status(&self) -> i32 {
        self.signal.map_or(self.exit_code, |signal| signal.saturating_add(128))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    pub processes: Vec<Listed>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listed {
    pub config: Program,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}
