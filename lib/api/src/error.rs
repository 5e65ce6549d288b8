//! Hatchway's own errors, from the proxy and from control.

use bytes::Bytes;
use hatchway_policy::words;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{headers, secret};

words! {
    pub enum Code {
        BadRequest = "bad_request",
        Unauthorized = "unauthorized",
        Forbidden = "forbidden",
        NotFound = "not_found",
        Conflict = "conflict",
        StaleExecution = "stale_execution",
        OverLimit = "over_limit",
        Internal = "internal",
        PortClosed = "port_closed",
        OutcomeUnknown = "outcome_unknown",
        EndpointUnverified = "endpoint_unverified",
        RouteDenied = "route_denied",
        BadGateway = "bad_gateway",
        OrchestratorFailed = "orchestrator_failed",
        Unavailable = "unavailable",
        Timeout = "timeout",
    }
}

impl Code {
    pub const fn status(self) -> StatusCode {
        match self {
            Self::BadRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Conflict | Self::StaleExecution => StatusCode::CONFLICT,
            Self::OverLimit => StatusCode::TOO_MANY_REQUESTS,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::PortClosed
            | Self::OutcomeUnknown
            | Self::EndpointUnverified
            | Self::RouteDenied
            | Self::BadGateway
            | Self::OrchestratorFailed => StatusCode::BAD_GATEWAY,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Timeout => StatusCode::GATEWAY_TIMEOUT,
        }
    }

    /// Whether nothing was done, so that the same request may be sent again.
    pub fn invites_retry(self) -> bool {
        matches!(self, Self::OverLimit | Self::Unavailable)
    }
}

/// An error as `application/problem+json` (RFC 9457).
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub code: Code,
    pub status: u16,
    pub detail: String,
    /// Also in the server's log line for this refusal.
    pub request_id: String,
}

impl Problem {
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self { code, status: code.status().as_u16(), detail: detail.into(), request_id: secret::random_hex(8) }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status: status.as_u16(), ..self }
    }

    pub fn response(&self) -> Response<Bytes> {
        let mut json = serde_json::to_vec(self).expect("plain data serialises");
        json.push(b'\n');
        self.response_as("application/problem+json", json.into())
    }

    /// In the form that the E2B SDKs read.
    pub fn e2b_response(&self) -> Response<Bytes> {
        let json = serde_json::json!({ "code": self.status, "message": self.detail, "request_id": self.request_id });
        self.response_as("application/json", format!("{json}\n").into())
    }

    pub fn response_as(&self, content_type: &'static str, body: Bytes) -> Response<Bytes> {
        let mut response = Response::new(body);
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or(self.code.status());
        let fields = response.headers_mut();
        fields.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        fields.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        fields.insert(headers::ERROR, HeaderValue::from_static(self.code.as_str()));
        fields.extend(HeaderValue::from_str(&self.request_id).ok().map(|id| (headers::REQUEST_ID, id)));
        if self.code.invites_retry() {
            fields.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
