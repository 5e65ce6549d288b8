//! What browsers need: links exchanged for cookies, preflights, and answers that a sibling sandbox cannot use or spoil.

use std::sync::Arc;

use bytes::Bytes;
use hatchway_api::headers;
use hatchway_policy::exposure::{Fetch, OwnOrigin, origin_of};
use hatchway_policy::route::Route;
use http::header::*;
use http::request::Parts;
use http::{Method, Response, StatusCode};

use crate::credential::{own_cookie, without_parameters};
use crate::refusal::{Form, Refusal};
use crate::target::{lists, words};

const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const SEC_FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
const CLEAR_SITE_DATA: HeaderName = HeaderName::from_static("clear-site-data");

pub fn fetch<'a>(head: &'a Parts, own: OwnOrigin<'a>) -> Fetch<'a> {
    // One that cannot be read is there, and is nobody's.
    let field = |name| head.headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or("null"));
    let (origin, referer, site, mode) = (field(ORIGIN), field(REFERER), field(SEC_FETCH_SITE), field(SEC_FETCH_MODE));
    Fetch { own, is_get: head.method == Method::GET, origin, referer, site, mode }
}

/// A person opening a page, as opposed to a script in a tab that they have forgotten.
pub fn is_navigation(head: &Parts, form: Form) -> bool {
    form == Form::Page
        && head.method == Method::GET
        && head.headers.get(SEC_FETCH_MODE).is_none_or(|mode| mode == "navigate")
}

/// Sends the browser to the same URL without its token. The host is stated, so no path can be read as another.
pub fn redeem(head: &Parts, host: &str, token: &str) -> Result<Response<Bytes>, Refusal> {
    let target =
        without_parameters(head.uri.path_and_query().map_or("/", |it| it.as_str()), &[headers::LINK_PARAMETER]);
    let response = Response::builder().status(StatusCode::SEE_OTHER).header(CACHE_CONTROL, "no-store");
    let cookie = format!("{}={token}; Path=/; Secure; HttpOnly; SameSite=None; Partitioned", headers::COOKIE);
    let location = format!("//{host}/{}", target.strip_prefix('/').unwrap_or(&target));
    let response = response.header(LOCATION, location).header(SET_COOKIE, cookie).body(Bytes::new());
    response.map_err(|_| Refusal::bad_request("the link is not a URL"))
}

pub fn is_preflight(head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(ORIGIN)
        && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// For a listed origin. The request that follows needs its credential as any other does.
pub fn preflight(head: &Parts, route: &Route) -> Option<Response<Bytes>> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let fields = response.headers_mut();
    share(fields, head.headers.get(ORIGIN)?, route).then_some(())?;
    for (asked, allowed) in [
        (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
        (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        fields.extend(head.headers.get(asked).map(|value| (allowed, value.clone())));
    }
    fields.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    Some(response)
}

/// Lets a listed origin read an answer, unless the app has had its own say. True if it is listed.
pub fn share(fields: &mut HeaderMap, origin: &HeaderValue, route: &Route) -> bool {
    let is_listed = origin.to_str().is_ok_and(|origin| route.exposure.lists(origin));
    if is_listed && !fields.contains_key(ACCESS_CONTROL_ALLOW_ORIGIN) {
        fields.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        fields.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        let own = "hatchway-error, hatchway-request-id, hatchway-generation, retry-after";
        fields.entry(ACCESS_CONTROL_EXPOSE_HEADERS).or_insert(HeaderValue::from_static(own));
        fields.append(VARY, HeaderValue::from_static("Origin"));
    }
    is_listed
}

/// What is kept of a request to fit the app's answer to the browser.
pub struct Outlook {
    pub route: Arc<Route>,
    /// Whether a link or a cookie is all that keeps others out.
    pub is_guarded: bool,
    /// The app's port and the client's origin, if the app was told that it is on `localhost`.
    pub localhost: Option<(u16, String)>,
}

impl Outlook {
    pub fn fit(&self, fields: &mut HeaderMap) {
        if self.is_guarded {
            self.guard(fields);
        }
        if let Some(((port, own), location)) = self.localhost.as_ref().zip(fields.get_mut(LOCATION))
            && let Ok(url) = location.to_str()
            && let Some(origin) = origin_of(url)
            && ["localhost", "127.0.0.1", "[::1]"].iter().any(|host| origin.ends_with(&format!("://{host}:{port}")))
            && let Ok(mapped) = HeaderValue::try_from(format!("{own}{}", &url[origin.len()..]))
        {
            *location = mapped;
        }
    }

    fn guard(&self, fields: &mut HeaderMap) {
        // A browser that is given `frame-ancestors` passes over `X-Frame-Options`, which may be the stricter.
        let has_policy = fields
            .get_all(CONTENT_SECURITY_POLICY)
            .iter()
            .any(|policy| policy.to_str().is_ok_and(|policy| policy.to_ascii_lowercase().contains("frame-ancestors")));
        let app_says = |word| !has_policy && lists(fields, &X_FRAME_OPTIONS, word);
        let mut policy =
            String::from(if app_says("deny") { "frame-ancestors 'none'" } else { "frame-ancestors 'self'" });
        for origin in self.route.exposure.origins.iter().filter(|_| !app_says("deny") && !app_says("sameorigin")) {
            policy.extend([" ", origin.as_str()]);
        }
        fields.append(
            CONTENT_SECURITY_POLICY,
            HeaderValue::try_from(policy).unwrap_or(HeaderValue::from_static("frame-ancestors 'none'")),
        );
        // Siblings share the browser's cache, and a shared cache does not know that the cookie is a credential.
        fields.append(VARY, HeaderValue::from_static("Origin, Sec-Fetch-Site, Cookie"));
    }
}

pub fn needs_confining(name: &HeaderName) -> bool {
    name == SET_COOKIE || name == CLEAR_SITE_DATA
}

/// Keeps an app from reaching its siblings, or Hatchway's own cookie, through the browser.
pub fn confine(fields: &mut HeaderMap) {
    if let Entry::Occupied(cookies) = fields.entry(SET_COOKIE) {
        let confined: Vec<_> = cookies.remove_entry_mult().1.filter_map(|cookie| host_only(&cookie)).collect();
        confined.into_iter().for_each(|cookie| _ = fields.append(SET_COOKIE, cookie));
    }
    if fields.contains_key(CLEAR_SITE_DATA) {
        // Cookies are cleared for the whole site, and all else for the origin.
        let kept = words(fields, &CLEAR_SITE_DATA).flat_map(|kind| match kind {
            b"\"*\"" => Some(&b"\"cache\", \"storage\""[..]),
            kind => Some(kind).filter(|kind| {
                !kind.to_ascii_lowercase().windows(7).any(|it| it == b"cookies") && !kind.contains(&b'*')
            }),
        });
        let kept =
            HeaderValue::from_bytes(&kept.collect::<Vec<_>>().join(&b", "[..])).ok().filter(|kept| !kept.is_empty());
        fields.remove(CLEAR_SITE_DATA);
        fields.extend(kept.map(|kept| (CLEAR_SITE_DATA, kept)));
    }
}

/// The cookie without its `Domain`, or `None` if it would pass for Hatchway's.
fn host_only(cookie: &HeaderValue) -> Option<HeaderValue> {
    let mut parts = cookie.as_bytes().split(|byte| *byte == b';');
    let pair = parts.next()?;
    // A cookie with no name is sent back as its value alone.
    if own_cookie(pair).or_else(|| own_cookie(pair.trim_ascii_start().strip_prefix(b"=")?)).is_some() {
        return None;
    }
    let is_domain = |part: &&[u8]| {
        part.split(|byte| *byte == b'=').next().is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
    };
    HeaderValue::from_bytes(
        &std::iter::once(pair).chain(parts.filter(|part| !is_domain(part))).collect::<Vec<_>>().join(&b';'),
    )
    .ok()
}
