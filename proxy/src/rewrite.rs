//! What the app sees of a request, and the client of a response: all of it, less Hatchway's own fields and those that
//! belong to one hop.

use hatchway_api::{Code, headers};
use http::header::*;
use http::uri::PathAndQuery;
use http::{StatusCode, Uri, Version, request, response};

use crate::refusal::Refusal;
use crate::target::{lists, words};

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// The truth about a client's connection.
pub struct Forwarded {
    pub address: HeaderValue,
    pub scheme: HeaderValue,
}

pub fn request(head: &mut request::Parts, has_body: bool, websocket: bool, forwarded: &Forwarded) {
    let fields = &mut head.headers;
    if let Some(authority) = head.uri.authority() {
        if let Ok(host) = HeaderValue::from_str(authority.as_str()) {
            fields.insert(HOST, host);
        }
        head.uri = Uri::from(head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")));
    }
    let mut takes_trailers = false;
    let mut cookies = 0;
    strip(fields, |name, value| match name.as_str() {
        "te" => {
            takes_trailers |= value.as_bytes().windows(8).any(|word| word.eq_ignore_ascii_case(b"trailers"));
            true
        }
        "cookie" => {
            cookies += 1;
            false
        }
        "forwarded" => true,
        // Some servers read an underscore in a name as a hyphen.
        name => name.starts_with("x-forwarded") || name.starts_with("x_forwarded"),
    });
    if cookies > 1 && head.version == Version::HTTP_2 {
        let joined = fields.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
        if let Ok(cookie) = HeaderValue::from_bytes(&joined) {
            fields.insert(COOKIE, cookie);
        }
    }
    if websocket {
        upgrade(fields);
    } else if takes_trailers {
        fields.insert(TE, HeaderValue::from_static("trailers"));
        fields.insert(CONNECTION, HeaderValue::from_static("te"));
    }
    // Said outright, since hyper would take a GET of unknown length to have no body.
    if has_body && !fields.contains_key(CONTENT_LENGTH) && !fields.contains_key(TRANSFER_ENCODING) {
        fields.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if let Some(host) = fields.get(HOST).cloned() {
        fields.insert(X_FORWARDED_HOST, host);
    }
    fields.insert(X_FORWARDED_FOR, forwarded.address.clone());
    fields.insert(X_FORWARDED_PROTO, forwarded.scheme.clone());
    head.version = Version::HTTP_11;
}

pub fn response(head: &mut response::Parts, websocket: bool, generation: HeaderValue) -> Result<(), Refusal> {
    let not_http = |detail| Refusal::new(Code::BadGateway, "bad_response", detail);
    let fields = &mut head.headers;
    let switching = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if switching && !(websocket && lists(fields, &UPGRADE, "websocket")) {
        return Err(not_http("the app switched to a protocol that the request did not ask for"));
    }
    let (mut coded, mut only_chunked) = (false, true);
    strip(fields, |name, value| {
        let is_coding = name == TRANSFER_ENCODING;
        coded |= is_coding;
        only_chunked &= !is_coding || value.as_bytes().eq_ignore_ascii_case(b"chunked");
        is_coding
    });
    if !only_chunked {
        return Err(not_http("the app used a transfer coding other than chunked"));
    }
    if coded {
        fields.remove(CONTENT_LENGTH);
    }
    if switching {
        upgrade(fields);
    }
    fields.insert(headers::GENERATION, generation);
    head.version = Version::HTTP_11;
    Ok(())
}

pub fn trailers(fields: &mut HeaderMap) {
    fields.retain(|name, _| !name.as_str().starts_with(headers::PREFIX));
}

/// Removes Hatchway's fields, those of one hop, and any that `also` picks.
fn strip(fields: &mut HeaderMap, mut also: impl FnMut(&HeaderName, &HeaderValue) -> bool) {
    let usual = |word: &[u8]| {
        ["keep-alive", "close", "upgrade", "te"].iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()))
    };
    let named =
        words(fields, &CONNECTION).filter(|word| !usual(word)).filter_map(|word| HeaderName::from_bytes(word).ok());
    // Naming one of these must not change where a message ends, or whom it is for.
    let named: Vec<_> = named.filter(|name| ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING].contains(name)).collect();
    fields.retain(|name, value| {
        let text = name.as_str();
        let one_hop =
            matches!(text, "connection" | "keep-alive" | "proxy-connection" | "upgrade") || named.contains(name);
        !(one_hop || text.starts_with(headers::PREFIX) || also(name, value))
    });
}

fn upgrade(fields: &mut HeaderMap) {
    fields.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    fields.insert(UPGRADE, HeaderValue::from_static("websocket"));
}
