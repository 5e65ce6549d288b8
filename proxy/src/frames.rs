//! Follows the WebSocket frames that go to a client, so that the proxy can tell when a close frame may be put in.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Reads only the lengths (RFC 6455, section 5.2), so extensions pass through.
#[derive(Debug, Default)]
pub struct Scanner {
    header: [u8; 14],
    header_seen: usize,
    payload_left: u64,
}

impl Scanner {
    pub fn at_boundary(&self) -> bool {
        self.header_seen == 0 && self.payload_left == 0
    }

    pub fn scan(&mut self, mut bytes: &[u8]) {
        while let [first, rest @ ..] = bytes {
            if self.payload_left > 0 {
                let skipped = bytes.len().min(usize::try_from(self.payload_left).unwrap_or(usize::MAX));
                self.payload_left -= skipped as u64;
                bytes = &bytes[skipped..];
                continue;
            }
            self.header[self.header_seen] = *first;
            self.header_seen += 1;
            bytes = rest;
            if let Some(length) = payload_length(&self.header[..self.header_seen]) {
                (self.header_seen, self.payload_left) = (0, length);
            }
        }
    }
}

/// `None` until the header is complete, which it is by 14 bytes.
fn payload_length(header: &[u8]) -> Option<u64> {
    let [_, second, rest @ ..] = header else { return None };
    let (mask, short) = (if second & 0x80 == 0 { 0 } else { 4 }, second & 0x7f);
    let extended = match short {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    let long = rest.get(..extended + mask)?[..extended].iter().fold(0, |length, byte| length << 8 | u64::from(*byte));
    Some(if extended == 0 { short.into() } else { long })
}

/// A client's socket, scanning what it has accepted.
pub struct Scanned<T> {
    pub socket: T,
    pub scanner: Scanner,
}

impl<T: AsyncRead + Unpin> AsyncRead for Scanned<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Scanned<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, buf))?;
        self.scanner.scan(&buf[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

    use super::*;

    proptest! {
        #[test]
        fn boundaries_are_found_however_the_bytes_are_cut(
            frames in prop::collection::vec((prop_oneof![0..130usize, 65_530..65_540usize], any::<bool>()), 1..5),
            step in 1..70_000usize,
        ) {
            let (mut bytes, mut boundaries) = (Vec::new(), Vec::new());
            for (length, masked) in frames {
                let mut frame = Frame::message(vec![0x88; length], OpCode::Data(Data::Binary), true);
                frame.header_mut().mask = masked.then_some([1, 2, 3, 4]);
                frame.format(&mut bytes).unwrap();
                boundaries.push(bytes.len());
            }
            let (mut scanner, mut seen) = (Scanner::default(), 0);
            for chunk in bytes.chunks(if step % 2 == 0 { step } else { 1 + step % 7 }) {
                scanner.scan(chunk);
                seen += chunk.len();
                prop_assert_eq!(scanner.at_boundary(), boundaries.contains(&seen));
            }
        }
    }
}
