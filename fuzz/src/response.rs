//! What an app sends: an HTTP response, or WebSocket frames. However it is cut up, it must be read the same.

use std::io::Cursor;
use std::task::Poll;

use bytes::Bytes;
use hatchway_proxy::parsers::{Arrivals, Decoder, Scanner};
use hatchway_tunnel::Ending;
use http::{HeaderMap, StatusCode};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;

struct Pieces<'a>(std::slice::Chunks<'a, u8>);

impl Arrivals for Pieces<'_> {
    fn take_next(&mut self) -> Bytes {
        Bytes::copy_from_slice(self.0.next().unwrap_or_default())
    }

    fn ending(&self) -> Option<Ending> {
        Some(Ending::Eof)
    }
}

fn decode(bytes: &[u8], step: usize) -> Option<(StatusCode, HeaderMap, Vec<u8>)> {
    let (mut decoder, mut pieces) = (Decoder::new(1024), Pieces(bytes.chunks(step)));
    let Poll::Ready(head) = decoder.head(&mut pieces, false) else { panic!("it waits after the end") };
    let (head, mut body, stated) = (head.ok()?, Vec::new(), decoder.left());
    loop {
        let Poll::Ready(frame) = decoder.frame(&mut pieces) else { panic!("it waits after the end") };
        let Some(frame) = frame.ok()? else { break };
        body.extend(frame.into_data().unwrap_or_default());
    }
    assert!(stated.is_none_or(|length| length == body.len() as u64));
    assert!(!head.headers().contains_key("transfer-encoding"));
    Some((head.status(), head.headers().clone(), body))
}

pub fn response(input: &[u8]) -> bool {
    let whole = decode(input, usize::MAX);
    assert!([1, 7].iter().all(|step| decode(input, *step) == whole));
    whole.is_some()
}

pub fn responses() -> Vec<Vec<u8>> {
    [
        "HTTP/1.1 200 OK|Content-Length: 4|Content-Length: 4||body",
        "HTTP/1.1 103 Hints|Link: a||HTTP/1.1 200 Fine|Transfer-Encoding: chunked||2;a=b|bo|A|0123456789|0|Sum: 1||",
        "HTTP/1.0 404 Not Found|Connection: close||until the end",
    ]
    .map(|response| response.replace('|', "\r\n").into())
    .into()
}

/// The scanner finds the boundaries that tungstenite does, as far as that can read.
pub fn frames(input: &[u8]) -> bool {
    let (mut cursor, mut boundaries) = (Cursor::new(input), Vec::new());
    let known = loop {
        let start = cursor.position();
        match FrameHeader::parse(&mut cursor) {
            Ok(Some((_, length))) => cursor.set_position(cursor.position().saturating_add(length)),
            Ok(None) => break u64::MAX,
            Err(_) => break start,
        }
        boundaries.push(cursor.position());
    };
    for step in [1, 5, usize::MAX] {
        let (mut scanner, mut seen) = (Scanner::default(), 0);
        for piece in input.chunks(step) {
            scanner.scan(piece);
            seen += piece.len() as u64;
            assert!(seen > known || scanner.at_boundary() == boundaries.binary_search(&seen).is_ok());
        }
    }
    boundaries.last() == Some(&(input.len() as u64))
}

pub fn websockets() -> Vec<Vec<u8>> {
    vec![b"\x81\x02hi\x82\x7e\x00\x03abc\x89\x80mask".into(), b"\x02\xff\0\0\0\0\0\0\0\x01mask!\x88\x00".into()]
}
