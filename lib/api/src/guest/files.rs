//! The messages of `filesystem.Filesystem`, and the query of `/files` and `/archive`.

use hatchway_policy::{Time, words};
use serde::{Deserialize, Serialize, Serializer};

use super::rpc::{Empty, Fault, FaultCode};

/// The request of `Stat`, `MakeDir`, `Remove`, `ListDir`, `WatchDir` and `CreateWatcher`.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct At {
    pub path: String,
    /// Of a listing. 0 is 1.
    pub depth: u32,
    /// Of a watch.
    pub recursive: bool,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    pub source: String,
    pub destination: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct Found {
    pub entry: Entry,
}

#[derive(Debug, Clone, Serialize)]
pub struct Listing {
    pub entries: Vec<Entry>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    /// Of a link's target, if it has one.
    #[serde(rename = "type")]
    pub kind: Kind,
    pub path: String,
    #[serde(serialize_with = "as_text")]
    pub size: u64,
    pub mode: u32,
    pub permissions: String,
    pub owner: String,
    pub group: String,
    pub modified_time: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symlink_target: Option<String>,
    pub is_symlink: bool,
}

fn as_text<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}

words! {
    pub enum Kind {
        File = "FILE_TYPE_FILE",
        Directory = "FILE_TYPE_DIRECTORY",
        Symlink = "FILE_TYPE_SYMLINK",
    }
}

/// One of the answer to an upload.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "type", rename = "file")]
pub struct Written {
    pub name: String,
    pub path: String,
}

words! {
    pub enum Change {
        Create = "create",
        Write = "write",
        Remove = "remove",
        /// Of the old name. The new one is a `create`.
        Rename = "rename",
        Chmod = "chmod",
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Event {
    /// From the directory that is watched.
    pub name: String,
    #[serde(rename = "type", serialize_with = "as_event_type")]
    pub change: Change,
}

fn as_event_type<S: Serializer>(change: &Change, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("EVENT_TYPE_{}", change.as_str().to_uppercase()))
}

/// One message of the answer to `WatchDir`.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Watched {
    Start(Empty),
    Filesystem(Event),
    Keepalive(Empty),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    pub watcher_id: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct Events {
    pub events: Vec<Event>,
}

/// The proxy and the guest both read it with this, so what a signature covers is what is done.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    pub path: String,
    pub username: String,
    /// What an archive is called, if `path` is a directory to put it in.
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature_expiration: Option<i64>,
}

impl Query {
    pub fn of(uri: &http::Uri) -> Result<Self, Fault> {
        serde_urlencoded::from_str(uri.query().unwrap_or_default()).map_err(|it| FaultCode::InvalidArgument.saying(it))
    }

    pub fn encode(&self) -> String {
        serde_urlencoded::to_string(self).expect("plain data serialises")
    }
}
