//! What the app sees of a request, and the client of a response: all of it, less Hatchway's own fields and those that
//! belong to one hop.

use std::borrow::Cow;

use bytes::Bytes;
use hatchway_api::headers;
use hatchway_api::secret::TOKEN_PREFIX;
use hatchway_policy::Purpose;
use hatchway_policy::exposure::{OwnOrigin, origin_of};
use http::header::*;
use http::{Request, StatusCode, Version, request, response};

use crate::browser;
use crate::credential::{without_cookie, without_parameters};
use crate::refusal::Refusal;
use crate::target::{lists, words};
use crate::visit::Client;

/// A request on its way to an app.
pub struct Onward<'a> {
    pub head: &'a request::Parts,
    pub own: OwnOrigin<'a>,
    pub client: &'a Client,
    pub purpose: Purpose,
    /// `localhost:PORT`, if that is what the app is told.
    pub localhost: Option<&'a str>,
}

impl Onward<'_> {
    /// The head in HTTP/1.1. `length` is the body's, if that is known. The framing is always stated afresh, so that the
    /// app cannot read it otherwise than the proxy did. hyper has refused any name, value or target with a line break.
    pub fn http1(&self, length: Option<u64>) -> Bytes {
        let (fields, target, mut out) = (&self.head.headers, self.target(), Vec::with_capacity(1024));
        let slash = if target.starts_with(['/', '*']) { "" } else { "/" };
        for part in [self.head.method.as_str(), " ", slash, &target, " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        write(&mut out, "host", self.host().as_bytes());
        let (mut states_length, mut takes_trailers) = (false, false);
        self.each_field(|name, value| match name {
            "content-length" => states_length = true,
            "te" => takes_trailers = true,
            name => write(&mut out, name, value),
        });
        match length {
            Some(0) if !states_length => {}
            Some(length) => write(&mut out, "content-length", HeaderValue::from(length).as_bytes()),
            None => {
                let inner = words(fields, &TRANSFER_ENCODING).filter(|coding| !coding.eq_ignore_ascii_case(b"chunked"));
                write(
                    &mut out,
                    "transfer-encoding",
                    &inner.chain([&b"chunked"[..]]).collect::<Vec<_>>().join(&b", "[..]),
                );
            }
        }
        if self.purpose.is_websocket() {
            out.extend_from_slice(b"connection: Upgrade\r\nupgrade: websocket\r\n");
        } else if takes_trailers {
            out.extend_from_slice(b"connection: te\r\nte: trailers\r\n");
        }
        out.extend_from_slice(b"\r\n");
        out.into()
    }

    pub fn http2(&self) -> Result<Request<()>, Refusal> {
        let uri = http::Uri::builder().scheme("http").authority(self.host()).path_and_query(&*self.target()).build();
        let uri = uri.map_err(|_| Refusal::bad_request("the request's target has no form in HTTP/2"))?;
        let mut request = Some(Request::builder().method(self.head.method.clone()).version(Version::HTTP_2).uri(uri));
        self.each_field(|name, value| request = request.take().map(|request| request.header(name, value)));
        request.and_then(|request| request.body(()).ok()).ok_or(Refusal::bad_request("a field has no form in HTTP/2"))
    }

    fn host(&self) -> &str {
        self.localhost.unwrap_or(self.own.host)
    }

    fn target(&self) -> Cow<'_, str> {
        let own: &[_] = match self.purpose {
            Purpose::ServicePort { .. } => &[headers::LINK_PARAMETER],
            Purpose::Control { .. } => &[headers::LINK_PARAMETER, "signature", "signature_expiration"],
        };
        without_parameters(self.head.uri.path_and_query().map_or("/", |target| target.as_str()), own)
    }

    /// All but `Host` and those of the connection.
    fn each_field(&self, mut emit: impl FnMut(&str, &[u8])) {
        let (fields, client) = (&self.head.headers, self.client);
        let (one_hop, joins_cookies, mut cookies) =
            (OneHop::of(fields), self.head.version == Version::HTTP_2, Vec::new());
        for (name, value) in fields {
            let (text, bytes) = (name.as_str(), value.as_bytes());
            match text {
                "te" if lists(fields, &TE, "trailers") => emit(text, b"trailers"),
                "content-length" => emit(text, bytes),
                "host" | "te" | "transfer-encoding" | "x-forwarded-for" => {}
                "x-forwarded-host" | "forwarded" if self.localhost.is_some() => {}
                _ if one_hop.has(name) || is_credential(name, value) => {}
                _ if is_forwarding(text) && (!client.is_load_balancer || text.contains('_')) => {}
                "cookie" => match without_cookie(bytes) {
                    rest if rest.is_empty() => {}
                    rest if joins_cookies => cookies.push(rest),
                    rest => emit(text, &rest),
                },
                "origin" | "referer" => {
                    emit(text, value.to_str().ok().map(|url| self.as_seen(url)).as_deref().map_or(bytes, str::as_bytes))
                }
                _ => emit(text, bytes),
            }
        }
        if !cookies.is_empty() {
            emit("cookie", &cookies.join(&b"; "[..]));
        }
        let told = |name| client.is_load_balancer && fields.contains_key(name);
        match told(headers::FORWARDED_FOR) {
            true => emit(
                "x-forwarded-for",
                &words(fields, &headers::FORWARDED_FOR)
                    .chain([client.address.as_bytes()])
                    .collect::<Vec<_>>()
                    .join(&b", "[..]),
            ),
            false => emit("x-forwarded-for", client.address.as_bytes()),
        }
        if !told(headers::FORWARDED_PROTO) {
            emit("x-forwarded-proto", client.scheme(fields).as_bytes());
        }
        if !told(headers::FORWARDED_HOST) && self.localhost.is_none() {
            emit("x-forwarded-host", self.own.host.as_bytes());
        }
    }

    /// A URL of the client's, as the app is to see it.
    fn as_seen<'u>(&self, url: &'u str) -> Cow<'u, str> {
        let url = without_parameters(url, &[headers::LINK_PARAMETER]);
        match self.localhost.zip(origin_of(&url).filter(|origin| self.own.is(origin))) {
            Some((localhost, origin)) => format!("http://{localhost}{}", &url[origin.len()..]).into(),
            None => url,
        }
    }
}

/// Some servers read an underscore in a name as a hyphen.
fn is_forwarding(name: &str) -> bool {
    name == "forwarded" || name.starts_with("x-forwarded") || name.starts_with("x_forwarded")
}

/// Apps have an `X-Access-Token` of their own, too.
fn is_credential(name: &HeaderName, value: &HeaderValue) -> bool {
    let is_ours = || {
        value.as_bytes().starts_with(TOKEN_PREFIX.as_bytes()) || hatchway_policy::capability::has_form(value.as_bytes())
    };
    name == headers::E2B_TRAFFIC_TOKEN || (name == headers::E2B_ACCESS_TOKEN && is_ours())
}

/// A request's trailers cannot bring in what its head could not.
pub fn request_trailers(fields: &mut HeaderMap) {
    trailers(fields);
    fields.retain(|name, value| {
        !is_forwarding(name.as_str()) && !is_credential(name, value) && name != HOST && name != COOKIE
    });
}

/// The end of a chunked request.
pub fn last_chunk(mut fields: HeaderMap) -> Bytes {
    request_trailers(&mut fields);
    let mut out = b"0\r\n".to_vec();
    for (name, value) in &fields {
        write(&mut out, name.as_str(), value.as_bytes());
    }
    out.extend_from_slice(b"\r\n");
    out.into()
}

fn write(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

pub fn response(head: &mut response::Parts, websocket: bool, generation: HeaderValue) -> Result<(), Refusal> {
    let fields = &mut head.headers;
    let switching = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if switching && !(websocket && lists(fields, &UPGRADE, "websocket")) {
        return Err(Refusal::bad_response("the app switched to a protocol that the request did not ask for"));
    }
    let (one_hop, mut reaches_browser) = (OneHop::of(fields), false);
    fields.retain(|name, _| {
        reaches_browser |= browser::needs_confining(name);
        name == CONTENT_LENGTH || !one_hop.has(name)
    });
    if switching {
        fields.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        fields.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
    if reaches_browser {
        browser::confine(fields);
    }
    fields.insert(headers::GENERATION, generation);
    Ok(())
}

pub fn trailers(fields: &mut HeaderMap) {
    let one_hop = OneHop(Vec::new());
    fields.retain(|name, _| !one_hop.has(name) && name != CONTENT_LENGTH && name != TRANSFER_ENCODING);
}

/// The fields that stop at the proxy: Hatchway's own, the usual ones, and these, which `Connection` names.
struct OneHop(Vec<HeaderName>);

impl OneHop {
    fn of(fields: &HeaderMap) -> Self {
        let usual =
            |word: &[u8]| ["keep-alive", "close", "upgrade"].iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()));
        let named = words(fields, &CONNECTION).filter(|word| !usual(word));
        Self(named.filter_map(|word| HeaderName::from_bytes(word).ok()).collect())
    }

    fn has(&self, name: &HeaderName) -> bool {
        let text = name.as_str();
        matches!(text, "connection" | "keep-alive" | "proxy-connection" | "upgrade")
            || text.starts_with(headers::PREFIX)
            || self.0.contains(name)
    }
}
