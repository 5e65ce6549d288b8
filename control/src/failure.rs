//! How a call fails.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use hatchway_api::secret::redact;
use hatchway_api::{Code, Problem};

pub type Outcome<T> = Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Failure(pub Problem);

pub fn fail(code: Code, detail: impl Into<String>) -> Failure {
    Failure(Problem::new(code, detail))
}

pub fn bad_request(detail: impl Into<String>) -> Failure {
    fail(Code::BadRequest, redact(&detail.into()))
}

pub fn conflict(detail: impl Into<String>) -> Failure {
    fail(Code::Conflict, detail)
}

pub fn not_found(what: impl std::fmt::Display) -> Failure {
    fail(Code::NotFound, format!("there is no {what}"))
}

impl From<anyhow::Error> for Failure {
    /// The cause goes to the log, where the request id finds it, and not to the caller.
    fn from(error: anyhow::Error) -> Self {
        // PostgreSQL's classes 08 and 57 are a lost connection, and a server that is stopping or starting.
        let is_outage = error.downcast_ref().is_some_and(|error| match error {
            sqlx::Error::Database(error) => {
                error.code().is_some_and(|code| code.len() == 5 && matches!(&code[..2], "08" | "57"))
            }
            error => matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut),
        });
        let problem = match is_outage {
            true => Problem::new(Code::Unavailable, "control cannot reach its database"),
            false => Problem::new(Code::Internal, "control could not do this; its log has the cause"),
        };
        hatchway_node::limited!(error, request_id = problem.request_id, error = format!("{error:#}"), "a call failed");
        Self(problem)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Problem { code, detail, request_id, .. } = &self.0;
        // Only this kind can quote whatever the caller sent.
        let detail = if *code == Code::BadRequest { "" } else { detail };
        hatchway_node::limited!(info, request_id, %code, detail, "refused a call");
        (axum::Extension(self.0.clone()), self.0.response().map(Body::from)).into_response()
    }
}
