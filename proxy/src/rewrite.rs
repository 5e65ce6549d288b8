//! What the app sees of a request, and the client of a response: all of it, less Hatchway's own fields and those that
//! belong to one hop.

use bytes::Bytes;
use hatchway_api::{Code, headers};
use http::header::*;
use http::{StatusCode, Version, request, response};

use crate::refusal::Refusal;
use crate::target::{lists, words};

/// The fields that give the truth about a client's connection, as they are written.
pub fn forwarded(client: std::net::IpAddr, scheme: &str) -> String {
    format!("x-forwarded-for: {}\r\nx-forwarded-proto: {scheme}\r\n", client.to_canonical())
}

/// The head in HTTP/1.1. `length` is the body's, if that is known. The framing is always stated afresh, so that the
/// app cannot read it otherwise than the proxy did. hyper has refused any name, value or target that holds a line break.
pub fn request(head: &request::Parts, length: Option<u64>, websocket: bool, forwarded: &str) -> Bytes {
    let fields = &head.headers;
    let mut out = Vec::with_capacity(512);
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let slash = if target.starts_with(['/', '*']) { "" } else { "/" };
    [head.method.as_str(), " ", slash, target, " HTTP/1.1\r\n"]
        .iter()
        .for_each(|part| out.extend_from_slice(part.as_bytes()));
    let host = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let host = host.or_else(|| fields.get(HOST).map(HeaderValue::as_bytes)).unwrap_or_default();
    write(&mut out, "host", host);

    let (one_hop, joins_cookies) = (OneHop::of(fields), head.version == Version::HTTP_2);
    let (mut cookies, mut states_length, mut takes_trailers) = (Vec::new(), false, false);
    for (name, value) in fields {
        match name.as_str() {
            "content-length" => states_length = true,
            "te" => takes_trailers = lists(fields, &TE, "trailers"),
            "host" | "forwarded" | "transfer-encoding" => {}
            // Some servers read an underscore in a name as a hyphen.
            text if one_hop.has(name) || text.starts_with("x-forwarded") || text.starts_with("x_forwarded") => {}
            "cookie" if joins_cookies => cookies.push(value.as_bytes()),
            text => write(&mut out, text, value.as_bytes()),
        }
    }
    if !cookies.is_empty() {
        write(&mut out, "cookie", &cookies.join(&b"; "[..]));
    }
    match length {
        Some(0) if !states_length => {}
        Some(length) => write(&mut out, "content-length", HeaderValue::from(length).as_bytes()),
        None => {
            let inner = words(fields, &TRANSFER_ENCODING).filter(|coding| !coding.eq_ignore_ascii_case(b"chunked"));
            write(&mut out, "transfer-encoding", &inner.chain([&b"chunked"[..]]).collect::<Vec<_>>().join(&b", "[..]));
        }
    }
    if websocket {
        out.extend_from_slice(b"connection: Upgrade\r\nupgrade: websocket\r\n");
    } else if takes_trailers {
        out.extend_from_slice(b"connection: te\r\nte: trailers\r\n");
    }
    write(&mut out, "x-forwarded-host", host);
    out.extend_from_slice(forwarded.as_bytes());
    out.extend_from_slice(b"\r\n");
    out.into()
}

/// The end of a chunked request. Its trailers cannot bring in what its head could not.
pub fn last_chunk(mut fields: HeaderMap) -> Bytes {
    trailers(&mut fields);
    let mut out = b"0\r\n".to_vec();
    for (name, value) in fields.iter().filter(|(name, _)| !name.as_str().contains("forwarded") && **name != HOST) {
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
        let detail = "the app switched to a protocol that the request did not ask for";
        return Err(Refusal::new(Code::BadGateway, "bad_response", detail));
    }
    let one_hop = OneHop::of(fields);
    fields.retain(|name, _| name == CONTENT_LENGTH || !one_hop.has(name));
    if switching {
        fields.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        fields.insert(UPGRADE, HeaderValue::from_static("websocket"));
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
