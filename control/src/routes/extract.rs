//! axum's extractors, refusing in Hatchway's own form, and paging.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{FromRequest, FromRequestParts, Request};
use hatchway_api::{Code, Page, Paging, Problem};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::Control;
use crate::failure::{Failure, Outcome, bad_request};

/// A JSON body, whatever the `Content-Type` says. An empty body is `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Control>> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, control: &Arc<Control>) -> Outcome<Self> {
        let arrived = timeout(control.settings.body_timeout, Bytes::from_request(request, control)).await;
        let bytes = arrived.map_err(|_| bad_request("the body did not arrive in time (--body-timeout)"))?.map_err(
            |refusal| {
                let detail = format!("{}; --max-body sets the limit", refusal.body_text());
                Failure(Problem::new(Code::BadRequest, detail).with_status(refusal.status()))
            },
        )?;
        let json = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            b"" => b"{}",
            // serde would take an array for a struct's fields in order.
            [b'[', ..] => return Err(bad_request("the body must be a JSON object")),
            json => json,
        };
        axum::Json::from_bytes(json).map(|json| Self(json.0)).map_err(|refusal| bad_request(refusal.body_text()))
    }
}

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Path), rejection(Failure))]
pub struct Path<T>(pub T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(Failure))]
pub struct Query<T>(pub T);

impl From<PathRejection> for Failure {
    fn from(refusal: PathRejection) -> Self {
        bad_request(refusal.body_text())
    }
}

impl From<QueryRejection> for Failure {
    fn from(refusal: QueryRejection) -> Self {
        bad_request(refusal.body_text())
    }
}

impl Query<Paging> {
    pub fn after(&self) -> &str {
        self.0.after.as_deref().unwrap_or_default()
    }

    pub fn limit(&self) -> Outcome<u64> {
        match self.0.limit.unwrap_or(100) {
            limit @ 1..=1000 => Ok(limit.into()),
            _ => Err(bad_request("limit: it must be from 1 to 1000")),
        }
    }

    pub fn page<T>(&self, items: Vec<T>, key: impl Fn(&T) -> String) -> axum::Json<Page<T>> {
        let next = items.last().filter(|_| self.limit().is_ok_and(|limit| items.len() as u64 == limit)).map(key);
        axum::Json(Page { items, next })
    }
}
