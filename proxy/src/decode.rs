//! Reads an app's HTTP/1.1 response off a stream. Its body is passed on in the very buffers that it arrived in.
//!
//! httparse does the parsing. This is only the framing (RFC 9112, sections 6 and 7). Nothing here leaves a waker: the
//! tunnel's task says when there is more.

use std::mem::MaybeUninit;
use std::task::{Poll, ready};

use bytes::{Bytes, BytesMut};
use hatchway_tunnel::{Ending, Stream};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body::Frame;
use hyper::ext::ReasonPhrase;

use crate::target::lists;

const MOST_FIELDS: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The stream ended before the response did.
    Lost,
    NotHttp,
}

/// A stream, or a fuzzer's bytes.
pub trait Arrivals {
    /// Empty if nothing more has come.
    fn take_next(&mut self) -> Bytes;

    fn ending(&self) -> Option<Ending>;
}

impl Arrivals for Stream {
    fn take_next(&mut self) -> Bytes {
        self.take(self.front().len())
    }

    fn ending(&self) -> Option<Ending> {
        self.peer_end()
    }
}

pub struct Decoder {
    /// Taken from the stream, and not yet decoded.
    unread: Bytes,
    /// The start of a head or a line whose end has not come.
    partial: BytesMut,
    in_line: bool,
    limit: usize,
    framing: Framing,
    keep_alive: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Framing {
    /// How much is left. The response is complete at 0.
    Length(u64),
    UntilEof,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    LineEnd,
    EmptyLine,
}

impl Decoder {
    /// `limit` is the largest head.
    pub fn new(limit: usize) -> Self {
        let (unread, partial) = Default::default();
        Self { unread, partial, in_line: false, limit, framing: Framing::UntilEof, keep_alive: false }
    }

    /// Passes over informational responses, other than 101.
    pub fn head(&mut self, stream: &mut impl Arrivals, answers_head: bool) -> Poll<Result<Response<()>, Fault>> {
        loop {
            let section = ready!(self.section(stream, Until::EmptyLine))?;
            if section.trim_ascii().is_empty() {
                continue;
            }
            let (mut response, persistent) = parse_head(&section).ok_or(Fault::NotHttp)?;
            let status = response.status();
            if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS {
                continue;
            }
            let stated = framing(response.headers_mut()).ok_or(Fault::NotHttp)?;
            let has_no_body = answers_head || matches!(status.as_u16(), 101 | 204 | 304);
            self.framing = if has_no_body { Framing::Length(0) } else { stated };
            self.keep_alive = persistent && self.framing != Framing::UntilEof;
            return Poll::Ready(Ok(response));
        }
    }

    /// The next of the body, or `None` at its end.
    pub fn frame(&mut self, stream: &mut impl Arrivals) -> Poll<Result<Option<Frame<Bytes>>, Fault>> {
        let data = |bytes| Poll::Ready(Ok(Some(Frame::data(bytes))));
        loop {
            self.framing = match self.framing {
                Framing::Length(0) => return Poll::Ready(Ok(None)),
                Framing::Chunk(0) => Framing::ChunkEnd,
                Framing::Length(ref mut left) | Framing::Chunk(ref mut left) => {
                    ready!(fill(&mut self.unread, stream))?;
                    let count = (*left).min(self.unread.len() as u64);
                    *left -= count;
                    return data(self.unread.split_to(count as usize));
                }
                Framing::UntilEof => match ready!(fill(&mut self.unread, stream)) {
                    Ok(()) => return data(std::mem::take(&mut self.unread)),
                    Err(_) if stream.ending() == Some(Ending::Eof) => Framing::Length(0),
                    Err(fault) => return Poll::Ready(Err(fault)),
                },
                Framing::ChunkSize => {
                    match httparse::parse_chunk_size(&ready!(self.section(stream, Until::LineEnd))?) {
                        Ok(httparse::Status::Complete((_, 0))) => Framing::Trailers,
                        Ok(httparse::Status::Complete((_, size))) => Framing::Chunk(size),
                        _ => return Poll::Ready(Err(Fault::NotHttp)),
                    }
                }
                Framing::ChunkEnd => match &ready!(self.section(stream, Until::LineEnd))?[..] {
                    b"\r\n" => Framing::ChunkSize,
                    _ => return Poll::Ready(Err(Fault::NotHttp)),
                },
                Framing::Trailers => {
                    let trailers =
                        parse_trailers(&ready!(self.section(stream, Until::EmptyLine))?).ok_or(Fault::NotHttp)?;
                    self.framing = Framing::Length(0);
                    return Poll::Ready(Ok((!trailers.is_empty()).then(|| Frame::trailers(trailers))));
                }
            };
        }
    }

    /// What is left of the body, if its length was stated.
    pub fn left(&self) -> Option<u64> {
        if let Framing::Length(left) = self.framing { Some(left) } else { None }
    }

    /// The whole body, if it came with its head.
    pub fn whole_body(&mut self) -> Option<Bytes> {
        let length = self.left().filter(|length| *length <= self.unread.len() as u64)?;
        self.framing = Framing::Length(0);
        Some(self.unread.split_to(length as usize))
    }

    /// Whether the exchange ended cleanly: the response is complete, and nothing came behind it.
    pub fn allows_reuse(&self) -> bool {
        self.keep_alive && self.left() == Some(0) && self.unread.is_empty()
    }

    pub fn forbid_reuse(&mut self) {
        self.keep_alive = false;
    }

    /// What came behind a 101.
    pub fn read_ahead(&self) -> Bytes {
        Bytes::copy_from_slice(&self.unread)
    }

    /// Each byte is looked at once, however the app cuts them up.
    fn section(&mut self, stream: &mut impl Arrivals, until: Until) -> Poll<Result<Bytes, Fault>> {
        loop {
            ready!(fill(&mut self.unread, stream))?;
            let has_text = |bytes: &[u8]| bytes.iter().any(|byte| *byte != b'\r');
            let mut line_start = 0;
            let end = memchr::memchr_iter(b'\n', &self.unread).find(|&end| {
                let is_empty = !std::mem::take(&mut self.in_line) && !has_text(&self.unread[line_start..end]);
                line_start = end + 1;
                is_empty || until == Until::LineEnd
            });
            self.in_line |= end.is_none() && has_text(&self.unread[line_start..]);
            let piece = self.unread.split_to(end.map_or(self.unread.len(), |end| end + 1));
            if self.partial.len() + piece.len() > self.limit {
                return Poll::Ready(Err(Fault::NotHttp));
            }
            if end.is_some() && self.partial.is_empty() {
                return Poll::Ready(Ok(piece));
            }
            self.partial.extend_from_slice(&piece);
            if end.is_some() {
                return Poll::Ready(Ok(std::mem::take(&mut self.partial).freeze()));
            }
            // A server of another protocol greets, and then waits for an answer.
            let begins = self.partial.trim_ascii_start();
            if self.framing == Framing::UntilEof && !begins.iter().zip(b"HTTP/").all(|(byte, right)| byte == right) {
                return Poll::Ready(Err(Fault::NotHttp));
            }
        }
    }
}

/// Ready when `unread` holds something.
fn fill(unread: &mut Bytes, stream: &mut impl Arrivals) -> Poll<Result<(), Fault>> {
    if unread.is_empty() {
        *unread = stream.take_next();
    }
    match stream.ending() {
        _ if !unread.is_empty() => Poll::Ready(Ok(())),
        None | Some(Ending::Park) => Poll::Pending,
        Some(Ending::Eof | Ending::Close | Ending::Abort) => Poll::Ready(Err(Fault::Lost)),
    }
}

/// The head, and whether the app will keep its connection open.
fn parse_head(section: &Bytes) -> Option<(Response<()>, bool)> {
    let mut fields = [const { MaybeUninit::uninit() }; MOST_FIELDS];
    let mut head = httparse::Response::new(&mut []);
    let parsed = httparse::ParserConfig::default().parse_response_with_uninit_headers(&mut head, section, &mut fields);
    parsed.ok().filter(httparse::Status::is_complete)?;
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::from_u16(head.code?).ok()?;
    // What nearly every app says is for this hop alone, and is not worth putting in the map to be taken out again.
    let is_usual =
        |field: &httparse::Header<'_>| field.name.eq_ignore_ascii_case("connection") && field.value == b"keep-alive";
    let usual = head.headers.iter().position(is_usual);
    *response.headers_mut() = collect(section, head.headers, usual)?;
    if let Some(reason) = head.reason.filter(|reason| Some(*reason) != response.status().canonical_reason()) {
        response.extensions_mut().insert(ReasonPhrase::try_from(reason.as_bytes()).ok()?);
    }
    let says = |word| lists(response.headers(), &http::header::CONNECTION, word);
    let persistent = !says("close") && (head.version == Some(1) || usual.is_some() || says("keep-alive"));
    Some((response, persistent))
}

fn parse_trailers(section: &Bytes) -> Option<HeaderMap> {
    match httparse::parse_headers(section, &mut [httparse::EMPTY_HEADER; MOST_FIELDS]) {
        Ok(httparse::Status::Complete((_, fields))) => collect(section, fields, None),
        _ => None,
    }
}

fn collect(section: &Bytes, fields: &[httparse::Header<'_>], left_out: Option<usize>) -> Option<HeaderMap> {
    // With room for `Hatchway-Generation`.
    let mut map = HeaderMap::with_capacity(fields.len() + 1);
    for (_, field) in fields.iter().enumerate().filter(|(at, _)| Some(*at) != left_out) {
        let value = HeaderValue::from_maybe_shared(section.slice_ref(field.value)).ok()?;
        map.append(HeaderName::from_bytes(field.name.as_bytes()).ok()?, value);
    }
    Some(map)
}

/// `None` if it is ambiguous, or uses a coding that no request offered. Leaves only a true length among the fields.
fn framing(fields: &mut HeaderMap) -> Option<Framing> {
    if fields.contains_key(TRANSFER_ENCODING) {
        let mut codings = fields.get_all(TRANSFER_ENCODING).iter();
        let is_chunked = codings.next()?.as_bytes().eq_ignore_ascii_case(b"chunked") && codings.next().is_none();
        fields.remove(TRANSFER_ENCODING);
        fields.remove(CONTENT_LENGTH);
        return is_chunked.then_some(Framing::ChunkSize);
    }
    let mut lengths = fields.get_all(CONTENT_LENGTH).iter();
    let Some(first) = lengths.next() else { return Some(Framing::UntilEof) };
    let length = first.to_str().ok().filter(|digits| !digits.starts_with('+'))?.parse().ok()?;
    if let Some(repeat) = lengths.next() {
        let agreed = (repeat == first && lengths.all(|other| other == first)).then(|| first.clone())?;
        fields.insert(CONTENT_LENGTH, agreed);
    }
    Some(Framing::Length(length))
}
