//! HTTP/2 frames by hand (RFC 9113, section 6), for what no library would send.

use anyhow::Result;
use http::Version;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::web::{Tls, Visitor};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const END_HEADERS: u8 = 4;
/// Of the head and of the stream.
pub const END: u8 = END_HEADERS | 1;
pub const ENHANCE_YOUR_CALM: u8 = 11;

#[derive(Clone, Copy)]
pub enum Kind {
    Data = 0,
    Headers = 1,
    Reset = 3,
    Settings = 4,
    GoAway = 7,
    Continuation = 9,
    Unknown = 200,
}

pub fn frame(kind: Kind, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind as u8, flags], &stream.to_be_bytes(), payload].concat()
}

pub fn cancel(stream: u32) -> Vec<u8> {
    frame(Kind::Reset, 0, stream, &[0, 0, 0, 8])
}

/// Not compressed. Neither part may be over 126 bytes.
pub fn field(name: &str, value: &str) -> Vec<u8> {
    [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
}

/// A frame's kind, its stream and its payload.
pub async fn read(io: &mut (impl AsyncRead + Unpin)) -> Result<(u8, u32, Vec<u8>)> {
    let (start, _flags, stream) = (io.read_u32().await?, io.read_u8().await?, io.read_u32().await?);
    let mut payload = vec![0; start as usize >> 8];
    io.read_exact(&mut payload).await?;
    Ok((start as u8, stream, payload))
}

impl Visitor {
    /// A request's HEADERS.
    pub fn frame(&self, method: &str, path: &str, stream: u32, flags: u8) -> Vec<u8> {
        let names = [":method", ":scheme", ":authority", ":path", "hatchway-token"];
        let fields = names.iter().zip([method, "https", &self.host, path, &self.credential]);
        frame(Kind::Headers, flags, stream, &fields.flat_map(|(name, value)| field(name, value)).collect::<Vec<_>>())
    }

    /// Opens a connection and sends `bytes` on it.
    pub async fn bare_http2(&self, bytes: &[u8]) -> Result<Tls> {
        let mut tls = self.tls(Version::HTTP_2).await?;
        tls.write_all(&[PREFACE, &frame(Kind::Settings, 0, 0, &[]), bytes].concat()).await?;
        tls.flush().await?;
        Ok(tls)
    }
}
