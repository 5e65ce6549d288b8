//! The proxy's own answers. None shows an internal address, or anything that the client sent.

use bytes::Bytes;
use hatchway_api::{Code, Problem};
use hatchway_policy::Rejection;
use http::header::ACCEPT;
use http::{HeaderMap, Response, StatusCode};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Refusal {
    pub code: Code,
    pub status: StatusCode,
    /// For the log.
    pub reason: &'static str,
    pub detail: &'static str,
}

impl Refusal {
    pub fn new(code: Code, reason: &'static str, detail: &'static str) -> Self {
        Self { code, status: code.status(), reason, detail }
    }

    pub fn bad_request(detail: &'static str) -> Self {
        Self::new(Code::BadRequest, "bad_request", detail)
    }

    /// Nothing was sent.
    pub fn unavailable(reason: &'static str, detail: &'static str) -> Self {
        Self::new(Code::Unavailable, reason, detail)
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
        let Self { code, status, reason, detail } = self;
        let problem = Problem::new(code, detail).with_status(status);
        hatchway_node::limited!(info, request_id = problem.request_id, %code, reason, sandbox, "refused a request");
        match form {
            Form::Json => problem.response(),
            Form::Page => problem.response_as("text/html; charset=utf-8", page(&problem).into()),
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    #[default]
    Json,
    Page,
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

/// Every part of it is the proxy's own text.
fn page(Problem { code, status, detail, request_id }: &Problem) -> String {
    let (title, reload) = match code {
        Code::PortClosed => ("Waiting for the app", "<meta http-equiv=refresh content=2>"),
        Code::Unavailable | Code::OverLimit => ("Not available right now", ""),
        Code::Unauthorized | Code::Forbidden => ("This sandbox is private", ""),
        _ => ("The request did not go through", ""),
    };
    let detail = detail.replace('<', "&lt;");
    format!(
        include_str!("refusal.html"),
        title = title,
        reload = reload,
        detail = detail,
        status = status,
        code = code,
        id = request_id
    )
}
