//! The names of Hatchway's headers. None with this prefix reaches an app, or a client from an app.

use http::HeaderName;

pub const PREFIX: &str = "hatchway-";

pub const TOKEN: HeaderName = HeaderName::from_static("hatchway-token");
pub const SANDBOX: HeaderName = HeaderName::from_static("hatchway-sandbox");
pub const PORT: HeaderName = HeaderName::from_static("hatchway-port");
pub const GENERATION: HeaderName = HeaderName::from_static("hatchway-generation");
pub const ERROR: HeaderName = HeaderName::from_static("hatchway-error");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("hatchway-request-id");
