//! Control operations: what a guest serves by itself, on port 49983. Processes and files are in E2B's wire protocol.

pub mod files;
pub mod process;
pub mod rpc;
pub mod socket;

use hatchway_policy::Access::{self, Exec, Read, Write};
use http::Method;

/// The version of E2B's agent whose features the guest has. The SDKs decide by it what they may ask.
pub const ENVD_VERSION: &str = "0.5.7";

macro_rules! operations {
    ($($name:ident = $method:ident $path:literal $access:ident,)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Operation {
            $($name,)+
        }

        impl Operation {
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The path is compared as it was sent, so that the proxy and the guest cannot read it differently.
            pub fn of(method: &Method, path: &str) -> Option<Self> {
                match (method, path) {
                    $((&Method::$method, $path) => Some(Self::$name),)+
                    _ => None,
                }
            }

            pub fn route(self) -> (Method, &'static str) {
                match self {
                    $(Self::$name => (Method::$method, $path),)+
                }
            }

            pub fn access(self) -> Access {
                match self {
                    $(Self::$name => $access,)+
                }
            }
        }
    };
}

operations! {
    Start = POST "/process.Process/Start" Exec,
    Connect = POST "/process.Process/Connect" Exec,
    ListProcesses = POST "/process.Process/List" Exec,
    Update = POST "/process.Process/Update" Exec,
    SendInput = POST "/process.Process/SendInput" Exec,
    StreamInput = POST "/process.Process/StreamInput" Exec,
    SendSignal = POST "/process.Process/SendSignal" Exec,
    CloseStdin = POST "/process.Process/CloseStdin" Exec,
    Terminal = GET "/terminal" Exec,
    Stat = POST "/filesystem.Filesystem/Stat" Read,
    ListDir = POST "/filesystem.Filesystem/ListDir" Read,
    WatchDir = POST "/filesystem.Filesystem/WatchDir" Read,
    CreateWatcher = POST "/filesystem.Filesystem/CreateWatcher" Read,
    GetWatcherEvents = POST "/filesystem.Filesystem/GetWatcherEvents" Read,
    RemoveWatcher = POST "/filesystem.Filesystem/RemoveWatcher" Read,
    Watch = GET "/watch" Read,
    Download = GET "/files" Read,
    Pack = GET "/archive" Read,
    Health = GET "/health" Read,
    MakeDir = POST "/filesystem.Filesystem/MakeDir" Write,
    Move = POST "/filesystem.Filesystem/Move" Write,
    Remove = POST "/filesystem.Filesystem/Remove" Write,
    Upload = POST "/files" Write,
    Unpack = POST "/archive" Write,
}

impl Operation {
    pub fn is_websocket(self) -> bool {
        matches!(self, Self::Terminal | Self::Watch)
    }

    /// Whether it is a POST that changes nothing, and so may be replayed as a GET may.
    pub fn only_looks(self) -> bool {
        matches!(self, Self::Stat | Self::ListDir)
    }
}
