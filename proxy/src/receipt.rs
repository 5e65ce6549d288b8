//! What is kept of a request to answer it, count it and log it.

use std::sync::Arc;

use hatchway_api::Code;
use hatchway_api::secret::redact;
use hatchway_policy::Purpose;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use tokio::time::Instant;

use crate::body::{ResponseBody, Source};
use crate::browser::{self, Outlook};
use crate::errand::Answered;
use crate::grants::Entry;
use crate::refusal::{Form, Refusal};
use crate::target::Target;
use crate::visit::Serving;
use crate::{Proxy, metrics};

pub struct Receipt {
    pub started: Instant,
    pub form: Form,
    pub purpose: Option<Purpose>,
    pub entry: Option<Arc<Entry>>,
    /// Present once the request is on its way to an app.
    pub outlook: Option<Outlook>,
    /// The page that made the request, and the sandbox that may list it.
    origin: Option<(HeaderValue, Box<str>)>,
    /// Present if the access log is on.
    logged: Option<Box<(Method, Uri)>>,
}

impl Receipt {
    pub fn new<B>(request: &Request<B>, proxy: &Proxy, started: Instant) -> Self {
        let logged = proxy.settings.access_log.then(|| Box::new((request.method().clone(), request.uri().clone())));
        let form = Form::asked_for(request.headers());
        Self { started, form, purpose: None, entry: None, outlook: None, origin: None, logged }
    }

    pub fn aim(&mut self, target: &Target<'_>, origin: Option<&HeaderValue>) {
        self.purpose = Some(target.purpose);
        self.origin = origin.map(|origin| (origin.clone(), (&*target.sandbox).into()));
        self.form = match target.purpose {
            Purpose::Control { .. } if self.form != Form::Page => Form::E2b,
            _ if target.is_grpc => Form::Grpc,
            _ => self.form,
        };
    }

    pub fn answered(&self, Answered { mut response, at }: Answered, serving: Serving) -> Response<ResponseBody> {
        self.note(response.status(), None, at);
        if let Some(outlook) = &self.outlook {
            outlook.fit(response.headers_mut());
            if let Some((origin, _)) = &self.origin {
                browser::share(response.headers_mut(), origin, &outlook.route);
            }
        }
        response.map(|source| ResponseBody { source, serving })
    }

    pub async fn refused(&self, refusal: Refusal, serving: Serving) -> Response<ResponseBody> {
        let mut response = refusal.answer(self.form, self.sandbox());
        self.note(response.status(), Some(refusal.code), Instant::now());
        if let Some((origin, sandbox)) = &self.origin {
            let route = match &self.outlook {
                Some(outlook) => Some(outlook.route.clone()),
                None => serving.visit.look_out(sandbox).await.ok(),
            };
            route.map(|route| browser::share(response.headers_mut(), origin, &route));
        }
        response.map(|bytes| ResponseBody { source: Source::Whole(bytes), serving })
    }

    fn sandbox(&self) -> Option<&str> {
        self.entry.as_ref().map(|entry| entry.sandbox.id.as_str())
    }

    fn note(&self, status: StatusCode, refused: Option<Code>, ended: Instant) {
        let took = ended - self.started;
        metrics::observe_request(self.purpose, refused, took);
        let Some((method, uri)) = self.logged.as_deref() else { return };
        let token = self.entry.as_ref().and_then(|entry| entry.token.get()).map(|token| token.id.as_str());
        let (sandbox, port) = (self.sandbox(), self.purpose.and_then(Purpose::port));
        let (path, status, seconds) = (redact(uri.path()), status.as_u16(), took.as_secs_f64());
        tracing::info!(target: "access", sandbox, port, token, %method, path, status, seconds, "request");
    }
}
