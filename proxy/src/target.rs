//! Which sandbox, port and protocol a request is for.

use std::borrow::Cow;

use hatchway_api::{Code, headers};
use hatchway_policy::identity::is_label;
use hatchway_policy::purpose::CONTROL_PORT;
use hatchway_policy::{Protocol, Purpose};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version};

use crate::refusal::Refusal;

#[derive(Debug, PartialEq, Eq)]
pub struct Target<'a> {
    /// A valid id, in lower case.
    pub sandbox: Cow<'a, str>,
    pub purpose: Purpose,
}

impl<'a> Target<'a> {
    /// From `<port>-<id>.<domain>`, or else from `Hatchway-Sandbox` and `Hatchway-Port`.
    pub fn of(request: &'a Parts, domain: &str) -> Result<Self, Refusal> {
        if request.method == Method::CONNECT {
            return Err(Refusal::bad_request("CONNECT is not served"));
        }
        let by_host = label_under(host(request)?, domain).map(|label| {
            let split = label.split_once('-');
            split.ok_or(Refusal::bad_request("the host name must begin with the port and the sandbox, as in 8000-demo"))
        });
        let by_headers = (single(&request.headers, &headers::PORT)?, single(&request.headers, &headers::SANDBOX)?);
        let (port, id) = match (by_host.transpose()?, by_headers) {
            (Some((port, id)), (named_port, named_id))
                if named_port.is_none_or(|named| named == port)
                    && named_id.is_none_or(|named| named.eq_ignore_ascii_case(id)) =>
            {
                (port, id)
            }
            (Some(_), _) => return Err(Refusal::bad_request("the host name and the Hatchway headers disagree")),
            (None, (Some(port), Some(id))) => (port, id),
            (None, _) => {
                let detail = "name a sandbox and a port, in the host name or in Hatchway-Sandbox and Hatchway-Port";
                return Err(Refusal::bad_request(detail));
            }
        };
        // One spelling for each port, so that each has one origin in a browser.
        let port = Some(port).filter(|port| port.starts_with(|first| matches!(first, '1'..='9')));
        let port =
            port.and_then(|port| port.parse().ok()).ok_or(Refusal::bad_request("the port is not from 1 to 65535"))?;
        if !is_label(id, 50) {
            return Err(Refusal::bad_request("the sandbox's id is not up to 50 letters, digits and inner hyphens"));
        }
        if port == CONTROL_PORT {
            return Err(Refusal::new(Code::Forbidden, "operation", "there is no such control operation"));
        }
        let has_upper_case = id.bytes().any(|byte| byte.is_ascii_uppercase());
        let sandbox = if has_upper_case { id.to_ascii_lowercase().into() } else { id.into() };
        let protocol = if is_websocket(request) { Protocol::Websocket } else { Protocol::Http };
        Ok(Self { sandbox, purpose: Purpose::ServicePort { port, protocol } })
    }
}

/// With its port, if it has one.
fn host(request: &Parts) -> Result<&str, Refusal> {
    match (request.uri.authority().map(|authority| authority.as_str()), single(&request.headers, &HOST)?) {
        (Some(target), Some(host)) if !target.eq_ignore_ascii_case(host) => {
            Err(Refusal::bad_request("the Host header and the request's target disagree"))
        }
        (Some(host), _) | (None, Some(host)) => Ok(host),
        (None, None) => Err(Refusal::bad_request("the request has no Host header")),
    }
}

fn label_under<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
    let name = name.strip_suffix('.').unwrap_or(name);
    let (label, rest) = name.split_at_checked(name.len().checked_sub(domain.len())?)?;
    label.strip_suffix('.').filter(|_| rest.eq_ignore_ascii_case(domain))
}

/// A field that may come once at most.
pub fn single<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Option<&'a str>, Refusal> {
    let mut values = headers.get_all(name).iter();
    match (values.next().map(HeaderValue::to_str), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(value)), None) => Ok(Some(value.trim_ascii())),
        _ => Err(Refusal::bad_request("Host and the Hatchway headers may each come once, in plain ASCII")),
    }
}

fn is_websocket(request: &Parts) -> bool {
    request.version == Version::HTTP_11
        && request.method == Method::GET
        && lists(&request.headers, &UPGRADE, "websocket")
        && lists(&request.headers, &CONNECTION, "upgrade")
}

pub fn lists(headers: &HeaderMap, name: &HeaderName, word: &str) -> bool {
    words(headers, name).any(|each| each.eq_ignore_ascii_case(word.as_bytes()))
}

/// The members of a comma-separated field.
pub fn words<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

pub fn parse_domain(text: &str) -> Result<String, &'static str> {
    let domain = text.trim().trim_start_matches("*.").trim_end_matches('.').to_ascii_lowercase();
    if domain.split('.').all(|label| is_label(label, 63)) { Ok(domain) } else { Err("it is not a domain name") }
}

#[cfg(test)]
mod tests {
    use hatchway_policy::examples::http;

    use super::*;

    fn target(uri: &str, fields: &[(&str, &str)]) -> Result<(String, Purpose), Code> {
        let request =
            fields.iter().fold(::http::Request::get(uri), |request, (name, value)| request.header(*name, *value));
        let (parts, ()) = request.body(()).unwrap().into_parts();
        let target = Target::of(&parts, "sb.test").map_err(|refusal| refusal.code)?;
        Ok((target.sandbox.into_owned(), target.purpose))
    }

    #[test]
    fn a_host_is_read_as_people_type_it() {
        for host in ["80-my-app.sb.test", "80-My-App.SB.Test:8443", "80-my-app.sb.test.", "80-my-app.sb.test.:443"] {
            assert_eq!(target("/", &[("host", host)]), Ok(("my-app".into(), http(80))), "{host}");
        }
        for host in ["sb.test", "127.0.0.1:8443", "[::1]:8443", "[::1]"] {
            let fields = [("host", host), ("hatchway-sandbox", "My-App"), ("hatchway-port", "80")];
            assert_eq!(target("/", &fields), Ok(("my-app".into(), http(80))), "{host}");
        }
    }

    #[test]
    fn anything_ambiguous_is_refused() {
        let host = ("host", "80-a.sb.test");
        for (uri, fields) in [
            ("/", &[host, host][..]),
            ("https://80-b.sb.test/", &[host]),
            ("/", &[host, ("hatchway-sandbox", "b")]),
            ("/", &[host, ("hatchway-port", "81")]),
            ("/", &[]),
        ] {
            assert_eq!(target(uri, fields), Err(Code::BadRequest), "{uri} {fields:?}");
        }
        for host in ["a.sb.test", "0-a.sb.test", "080-a.sb.test", "+80-a.sb.test", "65536-a.sb.test", "80-.sb.test"] {
            assert_eq!(target("/", &[("host", host)]), Err(Code::BadRequest), "{host}");
        }
        for host in ["80-a.x.sb.test", "80-a.sb.test.evil.test", "80-a.xsb.test", "sb.test"] {
            assert_eq!(target("/", &[("host", host)]), Err(Code::BadRequest), "{host}");
        }
    }
}
