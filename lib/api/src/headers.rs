//! The names of Hatchway's headers. None with this prefix reaches an app, or a client from an app.

use http::HeaderName;

pub const PREFIX: &str = "hatchway-";

pub const TOKEN: HeaderName = HeaderName::from_static("hatchway-token");
pub const SANDBOX: HeaderName = HeaderName::from_static("hatchway-sandbox");
pub const PORT: HeaderName = HeaderName::from_static("hatchway-port");
pub const GENERATION: HeaderName = HeaderName::from_static("hatchway-generation");
pub const ERROR: HeaderName = HeaderName::from_static("hatchway-error");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("hatchway-request-id");

pub const COOKIE: &str = "__Host-hatchway";
pub const LINK_PARAMETER: &str = "hatchway_token";
/// The WebSocket subprotocol that asks for raw TCP.
pub const TCP_PROTOCOL: &str = "hatchway.tcp";

pub const E2B_ACCESS_TOKEN: HeaderName = HeaderName::from_static("x-access-token");
pub const E2B_TRAFFIC_TOKEN: HeaderName = HeaderName::from_static("e2b-traffic-access-token");
pub const E2B_SANDBOX: HeaderName = HeaderName::from_static("e2b-sandbox-id");
pub const E2B_PORT: HeaderName = HeaderName::from_static("e2b-sandbox-port");
pub const E2B_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

pub const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
pub const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
