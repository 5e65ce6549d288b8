//! The proxy's own answers. None shows an internal address, or anything that the client sent.

use bytes::Bytes;
use hatchway_api::{Code, Problem};
use hatchway_node::crowd::Full;
use hatchway_policy::Rejection;
use hatchway_tunnel::memory::Overdrawn;
use http::header::ACCEPT;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Refusal {
    pub code: Code,
    pub status: StatusCode,
    /// For the log.
    pub reason: &'static str,
    pub detail: &'static str,
    /// Whether an HTTP/1.1 connection is closed behind it.
    pub is_last: bool,
}

impl Refusal {
    pub const fn new(code: Code, reason: &'static str, detail: &'static str) -> Self {
        Self { code, status: code.status(), reason, detail, is_last: false }
    }

    pub const fn bad_request(detail: &'static str) -> Self {
        Self::new(Code::BadRequest, "bad_request", detail)
    }

    /// Nothing was sent.
    pub fn unavailable(reason: &'static str, detail: &'static str) -> Self {
        Self::new(Code::Unavailable, reason, detail)
    }

    pub fn control_unreachable() -> Self {
        Self::unavailable("control", "the credential cannot be checked, since control cannot be reached")
    }

    pub fn closed_early() -> Self {
        Self::unavailable("closed", "the connection closed before the request was sent")
    }

    pub fn outcome_unknown() -> Self {
        Self::new(
            Code::OutcomeUnknown,
            "no_response",
            "the request was sent and no answer came, so it may have been carried out",
        )
    }

    pub fn timed_out() -> Self {
        Self::new(Code::Timeout, "response_timeout", "the app did not begin its response in time")
    }

    pub fn bad_response(detail: &'static str) -> Self {
        Self::new(Code::BadGateway, "bad_response", detail)
    }

    /// A rejection of the credential that the client presented.
    pub fn rejected(rejection: Rejection) -> Self {
        let code = match rejection {
            Rejection::RefreshRoute(_) => Code::StaleExecution,
            Rejection::Deny(reason) if !reason.is_bad_credential() => Code::Forbidden,
            Rejection::Deny(_) | Rejection::KeyRevoked => Code::Unauthorized,
        };
        Self::new(code, rejection.reason(), rejection.explanation())
    }

    /// Logs it, and makes the response.
    pub fn answer(self, form: Form, sandbox: Option<&str>) -> Response<Bytes> {
        let Self { code, status, reason, detail, .. } = self;
        let problem = Problem::new(code, detail).with_status(status);
        hatchway_node::limited!(info, request_id = problem.request_id, %code, reason, sandbox, "refused a request");
        if code == Code::OverLimit {
            hatchway_node::metrics::limit_reached(reason);
        }
        match form {
            Form::Json => problem.response(),
            Form::Page => problem.response_as("text/html; charset=utf-8", page(&problem).into()),
            // To the SDKs a 409 is a fact about a file, and a sandbox that is not there is a 502 in these words.
            Form::E2b => match reason {
                _ if code == Code::StaleExecution => problem.with_status(StatusCode::PRECONDITION_FAILED),
                "gone" => problem.with_status(StatusCode::BAD_GATEWAY),
                "paused" | "stopped" => {
                    let detail = format!("the sandbox was not found running: it is {reason}");
                    Problem { detail, ..problem }.with_status(StatusCode::BAD_GATEWAY)
                }
                _ => problem,
            }
            .e2b_response(),
            Form::Grpc => grpc(problem),
        }
    }
}

impl From<Overdrawn> for Refusal {
    fn from(overdrawn: Overdrawn) -> Self {
        let detail = match overdrawn {
            Overdrawn::Sandbox => "too many bytes are waiting to or from the sandbox (--sandbox-memory)",
            Overdrawn::Tenant => "too many bytes are waiting to or from the tenant's sandboxes (--tenant-memory)",
        };
        Self::new(Code::OverLimit, overdrawn.limit(), detail)
    }
}

impl From<Full> for Refusal {
    fn from(Full(limit): Full) -> Self {
        let detail = "too many connections are in use (--max-connections, --max-connections-per-address)";
        Self { is_last: true, ..Self::new(Code::OverLimit, limit, detail) }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    #[default]
    Json,
    Page,
    E2b,
    Grpc,
}

impl Form {
    /// A browser's navigation asks for HTML first.
    pub fn asked_for(headers: &HeaderMap) -> Self {
        match headers.get(ACCEPT) {
            Some(accept) if accept.as_bytes().starts_with(b"text/html") => Self::Page,
            _ => Self::Json,
        }
    }
}

/// A status with no message before it.
fn grpc(problem: Problem) -> Response<Bytes> {
    let status: u16 = match problem.code {
        // UNKNOWN, since UNAVAILABLE invites a retry.
        Code::OutcomeUnknown => 2,
        Code::BadRequest => 3,
        Code::Timeout => 4,
        Code::Forbidden | Code::RouteDenied => 7,
        Code::OverLimit => 8,
        Code::StaleExecution => 9,
        Code::Unavailable | Code::PortClosed | Code::EndpointUnverified => 14,
        Code::Unauthorized => 16,
        _ => 13,
    };
    let message =
        HeaderValue::try_from(&problem.detail).map(|detail| (HeaderName::from_static("grpc-message"), detail));
    let mut response = problem.with_status(StatusCode::OK).response_as("application/grpc", Bytes::new());
    response.headers_mut().insert("grpc-status", status.into());
    response.headers_mut().extend(message);
    response
}

/// Every part of it is the proxy's own text.
fn page(Problem { code, status, detail, request_id }: &Problem) -> String {
    let (title, colour, waiting) = match code {
        Code::PortClosed => ("Waiting for the app", "#3b82f6", include_str!("waiting.html")),
        Code::Unavailable | Code::OverLimit => ("Not available right now", "#f59e0b", ""),
        Code::Unauthorized | Code::Forbidden => ("This sandbox is private", "#8b8b94", ""),
        _ => ("The request did not go through", "#ef4444", ""),
    };
    let detail = detail.replace('<', "&lt;");
    format!(
        include_str!("refusal.html"),
        title = title,
        colour = colour,
        waiting = waiting,
        detail = detail,
        status = status,
        code = code,
        id = request_id
    )
}
