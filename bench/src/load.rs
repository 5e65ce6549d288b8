//! Makes load, and checks every answer. Each function gives how many things it did, or how long each took in µs.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt, stream};
use hatchway_client::transport::{provider, roots};
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::web::{Tls, Visitor, WebSocket, echo};
use http::Version;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ClientConfig, HandshakeKind};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

/// An HTTP/1.1 connection, with as little as can be between the socket and the check.
pub struct Line(BufReader<Tls>);

impl Line {
    pub async fn open(visitor: &Visitor) -> Result<Self> {
        Ok(Self(BufReader::with_capacity(32 * 1024, visitor.tls(Version::HTTP_11).await?)))
    }

    pub async fn open_many(visitor: &Visitor, count: usize) -> Result<Vec<Self>> {
        try_join_all((0..count).map(|_| Self::open(visitor))).await
    }

    /// The answer must be a 200 of a stated length, which is given. `check` is shown its body.
    async fn exchange(&mut self, request: &[u8], mut check: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        self.0.write_all(request).await?;
        self.0.flush().await?;
        let (mut line, mut length) = (Vec::new(), None);
        self.0.read_until(b'\n', &mut line).await?;
        ensure!(line.starts_with(b"HTTP/1.1 200"), "{:?}", String::from_utf8_lossy(&line));
        while line.len() > 2 {
            line.clear();
            self.0.read_until(b'\n', &mut line).await?;
            if line.get(..15).is_some_and(|name| name.eq_ignore_ascii_case(b"content-length:")) {
                length = str::from_utf8(&line[15..])?.trim().parse::<u64>().ok();
            }
        }
        let length = length.context("the answer has no length")?;
        let mut left = length as usize;
        while left > 0 {
            let piece = self.0.fill_buf().await?;
            ensure!(!piece.is_empty() && piece.len() <= left, "the body has the wrong length");
            check(piece)?;
            let count = piece.len();
            self.0.consume(count);
            left -= count;
        }
        Ok(length)
    }

    /// Of `/1024`.
    pub async fn get(&mut self, request: &str) -> Result<f64> {
        let started = Instant::now();
        let check = |piece: &[u8]| {
            ensure!(piece == &[b'x'; 1024][..piece.len().min(1024)], "the body is wrong");
            Ok(())
        };
        ensure!(self.exchange(request.as_bytes(), check).await? == 1024, "the body is not 1 KiB");
        Ok(started.elapsed().as_secs_f64() * 1e6)
    }

    pub async fn download(&mut self, visitor: &Visitor, mebibytes: u64) -> Result<u64> {
        let (request, mut pattern) =
            (visitor.head(&format!("GET /download/{}", mebibytes << 20), ""), Pattern::default());
        Ok(self.exchange(request.as_bytes(), |piece| pattern.check(piece)).await? >> 20)
    }

    pub async fn upload(&mut self, visitor: &Visitor, mebibytes: u64) -> Result<u64> {
        let (total, mut said) = (mebibytes << 20, Vec::new());
        self.0.write_all(visitor.head("POST /upload", &format!("Content-Length: {total}\r\n")).as_bytes()).await?;
        for piece in Pattern::pieces(total) {
            self.0.write_all(&piece).await?;
        }
        let keep = |piece: &[u8]| {
            said.extend_from_slice(piece);
            Ok(())
        };
        self.exchange(b"", keep).await?;
        ensure!(said == total.to_string().as_bytes(), "the upload was cut short");
        Ok(mebibytes)
    }
}

pub fn small(visitor: &Visitor) -> String {
    visitor.head("GET /1024", "")
}

/// Takes `requests` in turn on 64 connections, as fast as they are answered, until `is_enough` of them.
pub async fn flat_out(visitor: &Visitor, requests: &[String], is_enough: impl Fn(usize) -> bool) -> Result<u64> {
    let next = Cell::new(0);
    let client = async |mut line: Line| {
        while !is_enough(next.get()) {
            line.get(&requests[next.replace(next.get() + 1) % requests.len()]).await?;
        }
        anyhow::Ok(())
    };
    try_join_all(Line::open_many(visitor, 64).await?.into_iter().map(client)).await?;
    Ok(next.get() as u64)
}

/// Each is timed from when it was due, whether or not a connection was free for it then.
pub async fn paced(visitor: &Visitor, a_second: f64, span: Duration) -> Result<Vec<f64>> {
    let (request, mut free) = (small(visitor), Line::open_many(visitor, 64).await?);
    try_join_all(free.iter_mut().map(|line| line.get(&request))).await?;
    let (count, (ticks, mut due)) = ((span.as_secs_f64() * a_second) as usize, tokio::sync::mpsc::unbounded_channel());
    // tokio's timers are only good to a millisecond.
    std::thread::spawn(move || {
        let started = Instant::now();
        (0..count).map(|number| started + Duration::from_secs_f64(number as f64 / a_second)).try_for_each(|at| {
            std::thread::sleep(at.saturating_duration_since(Instant::now()));
            ticks.send(at)
        })
    });
    let (request, mut busy, mut times) = (&request, FuturesUnordered::new(), Vec::new());
    while times.len() < count {
        tokio::select! {
            Some(at) = due.recv(), if !free.is_empty() => {
                let mut line = free.pop().unwrap();
                busy.push(async move { line.get(request).await.map(|_| (line, at.elapsed())) });
            }
            Some(done) = busy.next() => {
                let (line, took) = done?;
                free.push(line);
                times.push(took.as_secs_f64() * 1e6);
            }
        }
    }
    Ok(times)
}

pub async fn h2load(visitor: &Visitor, version: Version, bytes: u64, count: u64, more: &[&str]) -> Result<u64> {
    let mut h2load = tokio::process::Command::new("h2load");
    h2load.args(if version == Version::HTTP_2 { ["-c8", "-m8"] } else { ["-c64", "--h1"] }).args(more);
    h2load.args([format!("-n{count}"), format!("--connect-to={}", visitor.proxy), "-N30".into()]);
    // The one that browsers choose.
    h2load.arg("--tls13-ciphers=TLS_AES_128_GCM_SHA256");
    h2load.args([
        "-H",
        &format!("hatchway-token: {}", visitor.credential),
        &format!("https://{}/{bytes}", visitor.host),
    ]);
    let summary = String::from_utf8(h2load.output().await.context("cannot run h2load; run `make bench`")?.stdout)?;
    let all_right = [format!("{count} succeeded"), format!("{count} 2xx"), format!("({}) data", count * bytes)];
    ensure!(all_right.iter().all(|line| summary.contains(line)), "a response was wrong:\n{summary}");
    Ok(count)
}

pub async fn websockets(visitor: &Visitor, path: &str, count: usize) -> Result<Vec<WebSocket>> {
    let open = async |_| {
        let mut socket = visitor.try_websocket(path).await.map_err(|reply| anyhow::anyhow!("{reply:?}"))?;
        echo(&mut socket, "hello").await.map(|()| socket)
    };
    stream::iter(0..count).map(open).buffer_unordered(16).try_collect().await
}

pub async fn echoes(sockets: &mut [WebSocket], bytes: usize, each: u64) -> Result<u64> {
    let client = async |socket: &mut WebSocket| {
        let mut pattern = Pattern::default();
        for _ in 0..each {
            echo(socket, pattern.take(bytes)).await?;
        }
        anyhow::Ok(each)
    };
    Ok(try_join_all(sockets.iter_mut().map(client)).await?.into_iter().sum())
}

/// One request on each connection. The key exchange is X25519, which every contender has.
pub async fn handshakes(visitor: &Visitor, ca: &str, kind: HandshakeKind, count: u64) -> Result<u64> {
    let client = async |_| {
        let provider =
            CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519], ..CryptoProvider::clone(&provider()) };
        let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let mut tls = builder.with_root_certificates(roots(ca)?).with_no_client_auth();
        if kind == HandshakeKind::Full {
            tls.resumption = Resumption::disabled();
        }
        let visitor = Visitor { tls: Arc::new(tls), ..visitor.clone() };
        for number in 0..count / 16 {
            let mut line = Line::open(&visitor).await?;
            line.get(&small(&visitor)).await?;
            ensure!(number == 0 || line.0.get_ref().get_ref().1.handshake_kind() == Some(kind), "it was not {kind:?}");
            line.0.shutdown().await?;
        }
        Ok(count / 16)
    };
    Ok(try_join_all((0..16).map(client)).await?.into_iter().sum())
}
