//! Which sandbox, port and protocol a request is for.

use std::borrow::Cow;

use hatchway_api::guest::Operation;
use hatchway_api::headers;
use hatchway_policy::identity::is_label;
use hatchway_policy::purpose::CONTROL_PORT;
use hatchway_policy::{Access, Protocol, Purpose};
use http::header::{CONNECTION, CONTENT_TYPE, HOST, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version};

use crate::refusal::Refusal;

pub const UNADDRESSED: Refusal =
    Refusal::bad_request("name a sandbox and a port, in the host name or in Hatchway-Sandbox and Hatchway-Port");

#[derive(Debug, PartialEq, Eq)]
pub struct Target<'a> {
    /// A valid id, in lower case.
    pub sandbox: Cow<'a, str>,
    pub purpose: Purpose,
    /// For the purpose `control`, unless there is no such operation.
    pub operation: Option<Operation>,
    /// Whether the host name is this port's alone, and so an origin of its own.
    pub has_own_host: bool,
    pub is_grpc: bool,
}

impl<'a> Target<'a> {
    /// From `<port>-<id>.<domain>`, or else from a pair of headers. `None` if it has neither.
    pub fn of(request: &'a Parts, host: &'a str, domain: &str) -> Result<Option<Self>, Refusal> {
        if request.method == Method::CONNECT {
            return Err(Refusal::bad_request("CONNECT is not served"));
        }
        let by_host = label_under(host, domain).map(|label| {
            let split = label.split_once('-');
            split.ok_or(Refusal::bad_request("the host name must begin with the port and the sandbox, as in 8000-demo"))
        });
        let (has_own_host, field) = (by_host.is_some(), |name| single(&request.headers, name));
        let (port, id) = match (by_host.transpose()?, (field(&headers::PORT)?, field(&headers::SANDBOX)?)) {
            (Some((port, id)), (named_port, named_id))
                if named_port.is_none_or(|named| named == port)
                    && named_id.is_none_or(|named| named.eq_ignore_ascii_case(id)) =>
            {
                (port, id)
            }
            (Some(_), _) => return Err(Refusal::bad_request("the host name and the Hatchway headers disagree")),
            (None, (Some(port), Some(id))) => (port, id),
            (None, _) => match field(&headers::E2B_PORT)?.zip(field(&headers::E2B_SANDBOX)?) {
                Some(named) => named,
                None => return Ok(None),
            },
        };
        // One spelling for each port, so that each has one origin in a browser.
        let port = Some(port).filter(|port| port.starts_with(|first| matches!(first, '1'..='9')));
        let port =
            port.and_then(|port| port.parse().ok()).ok_or(Refusal::bad_request("the port is not from 1 to 65535"))?;
        if !is_label(id, 50) {
            return Err(Refusal::bad_request("the sandbox's id is not up to 50 letters, digits and inner hyphens"));
        }
        let has_upper_case = id.bytes().any(|byte| byte.is_ascii_uppercase());
        let sandbox = if has_upper_case { id.to_ascii_lowercase().into() } else { id.into() };
        if port == CONTROL_PORT {
            return Ok(Some(Self::control(sandbox, Operation::of(&request.method, request.uri.path()))));
        }
        let is_grpc = is_grpc(request);
        let protocol = match is_websocket(request) {
            true if lists(&request.headers, &SEC_WEBSOCKET_PROTOCOL, headers::TCP_PROTOCOL) => Protocol::Tcp,
            true => Protocol::Websocket,
            false if is_grpc => Protocol::H2c,
            false => Protocol::Http,
        };
        Ok(Some(Self {
            sandbox,
            purpose: Purpose::ServicePort { port, protocol },
            operation: None,
            has_own_host,
            is_grpc,
        }))
    }

    pub fn control(sandbox: Cow<'a, str>, operation: Option<Operation>) -> Self {
        let purpose = Purpose::Control { access: operation.map_or(Access::Read, Operation::access) };
        Self { sandbox, purpose, operation, has_own_host: false, is_grpc: false }
    }
}

pub fn is_api(host: &str, domain: &str) -> bool {
    host.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("api."))
        && label_under(host, domain).is_some_and(|label| label.len() == 3)
}

/// gRPC-Web is plain HTTP.
fn is_grpc(request: &Parts) -> bool {
    let kind = || request.headers.get(CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/grpc");
    request.version == Version::HTTP_2
        && request.method == Method::POST
        && kind().is_some_and(|rest| !rest.starts_with(b"-"))
}

/// With its port, if it has one.
pub fn host(request: &Parts) -> Result<&str, Refusal> {
    match (request.uri.authority().map(|authority| authority.as_str()), single(&request.headers, &HOST)?) {
        (Some(target), Some(host)) if !target.eq_ignore_ascii_case(host) => {
            Err(Refusal::bad_request("the Host header and the request's target disagree"))
        }
        (Some(host), _) | (None, Some(host)) => Ok(host),
        (None, None) => Err(Refusal::bad_request("the request has no Host header")),
    }
}

fn label_under<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    let (name, port) = host.rsplit_once(':').unwrap_or((host, ""));
    // The host is given back in redirects, where anything else could make it a user's name.
    let name = Some(name).filter(|_| port.bytes().all(|byte| byte.is_ascii_digit()))?;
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

pub fn is_websocket(request: &Parts) -> bool {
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
    use hatchway_api::Code;
    use hatchway_policy::examples::http;

    use super::*;

    fn target(uri: &str, fields: &[(&str, &str)]) -> Result<(String, Purpose), Code> {
        let request =
            fields.iter().fold(::http::Request::get(uri), |request, (name, value)| request.header(*name, *value));
        let (parts, ()) = request.body(()).unwrap().into_parts();
        let target = host(&parts).and_then(|host| Target::of(&parts, host, "sb.test")?.ok_or(UNADDRESSED));
        let target = target.map_err(|refusal| refusal.code)?;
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
