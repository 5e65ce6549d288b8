//! Clients that misbehave. Each attack fails unless the proxy refuses it clearly.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use hatchway_api::Secret;
use hatchway_api::secret::TOKEN_PREFIX;
use http::Version;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::frames::{self, Kind};
use crate::web::{Visitor, full};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Attack {
    DrippedHeads,
    DrippedBodies,
    OversizedHeads,
    AmbiguousLengths,
    DisagreeingHosts,
    RapidResets,
    EndlessContinuations,
    DataBehindUpgrades,
    RandomTokens,
}

impl Attack {
    pub const ALL: [Self; 9] = [
        Self::DrippedHeads,
        Self::DrippedBodies,
        Self::OversizedHeads,
        Self::AmbiguousLengths,
        Self::DisagreeingHosts,
        Self::RapidResets,
        Self::EndlessContinuations,
        Self::DataBehindUpgrades,
        Self::RandomTokens,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::DrippedHeads => "dripped heads",
            Self::DrippedBodies => "dripped bodies",
            Self::OversizedHeads => "oversized heads",
            Self::AmbiguousLengths => "ambiguous lengths",
            Self::DisagreeingHosts => "a Host that disagrees",
            Self::RapidResets => "rapid resets",
            Self::EndlessContinuations => "endless continuation frames",
            Self::DataBehindUpgrades => "data behind a refused upgrade",
            Self::RandomTokens => "random tokens",
        }
    }

    /// `visitor` has a good token for a witness, at which no POST to `/once` may arrive.
    pub async fn make(self, visitor: &Visitor) -> Result<()> {
        let post = |fields: &str| visitor.head("POST /once/smuggled/client/1", fields);
        match self {
            Self::DrippedHeads => refused(visitor, "GET / HTTP/1.1\r\nX-Slow: ", Then::Drip, 400, "in time").await,
            Self::DrippedBodies => {
                refused(visitor, &post("Content-Length: 99999\r\n"), Then::Drip, 400, "in time").await
            }
            Self::OversizedHeads => {
                let large = "x".repeat(70_000);
                refused(visitor, &post(&format!("X-Large: {large}\r\n")), Then::Wait, 431, "--max-head").await?;
                let mut connection = visitor.try_connect(Version::HTTP_2).await?;
                let reply =
                    connection.exchange(connection.request("GET", "/").header("x-large", large), full("")).await?;
                ensure!(reply.outcome() == (431, "bad_request"), "{reply:?}");
                Ok(())
            }
            Self::AmbiguousLengths => {
                for (fields, body, cause) in [
                    ("Content-Length: 5\r\nTransfer-Encoding: chunked\r\n", "0\r\n\r\n", "both"),
                    ("Transfer-Encoding: chunked\r\nCONTENT-LENGTH: 5\r\n", "0\r\n\r\n", "both"),
                    ("Content-Length: 1\r\nContent-Length: 2\r\n", "ab", "ambiguous"),
                    ("Content-Length: +1\r\n", "a", "ambiguous"),
                    ("Transfer-Encoding: chunked, identity\r\n", "0\r\n\r\n", "ambiguous"),
                    ("Transfer-Encoding : chunked\r\n", "0\r\n\r\n", "ambiguous"),
                    ("Transfer-Encoding: chunked\r\n", "0x1\r\na\r\n0\r\n\r\n", "malformed"),
                ] {
                    refused(visitor, &(post(fields) + body), Then::Wait, 400, cause).await.context(fields)?;
                }
                Ok(())
            }
            Self::DisagreeingHosts => {
                let elsewhere = visitor.to_port(1).host;
                let request = visitor.head(&format!("POST https://{elsewhere}/once/a/b/1"), "Connection: close\r\n");
                refused(visitor, &request, Then::Wait, 400, "disagree").await?;
                let mut connection = visitor.try_connect(Version::HTTP_2).await?;
                let reply =
                    connection.exchange(connection.request("GET", "/").header("host", elsewhere), full("")).await?;
                ensure!(reply.outcome() == (400, "bad_request"), "{reply:?}");
                Ok(())
            }
            Self::RapidResets => {
                let pair = |stream| [visitor.frame("GET", "/", stream, frames::END), frames::cancel(stream)].concat();
                told_to_calm_down(visitor, (0..500).flat_map(|number| pair(2 * number + 1)).collect()).await
            }
            Self::EndlessContinuations => {
                let more = frames::frame(Kind::Continuation, 0, 1, &frames::field("x", "y"));
                told_to_calm_down(visitor, [visitor.frame("GET", "/", 1, 0), more.repeat(1000)].concat()).await
            }
            Self::DataBehindUpgrades => {
                let (upgrade, behind) =
                    ("Connection: Upgrade\r\nUpgrade: websocket\r\n", post("Content-Length: 0\r\n"));
                let by_proxy = visitor.holding("wrong").head("GET /", upgrade) + &behind;
                refused(visitor, &by_proxy, Then::Wait, 401, "unauthorized").await?;
                let say = format!("{upgrade}X-Say: HTTP/1.1 403 No|Content-Length: 6||by app\r\n");
                refused(visitor, &(visitor.head("GET /say-and-hold", &say) + &behind), Then::Wait, 403, "by app").await
            }
            Self::RandomTokens => {
                let shared = visitor.try_connect(Version::HTTP_2).await?;
                let guesses = (0..250).map(async |_| {
                    let mut connection = shared.share().holding(Secret::generate(TOKEN_PREFIX).expose());
                    let reply = connection.exchange(connection.request("GET", "/"), full("")).await?;
                    ensure!(matches!(reply.outcome(), (401, "unauthorized") | (429, "over_limit")), "{reply:?}");
                    Ok(())
                });
                try_join_all(guesses).await.map(drop)
            }
        }
    }
}

enum Then {
    Wait,
    Drip,
}

/// The proxy must give one response, which names `cause`, and then close the connection.
async fn refused(visitor: &Visitor, request: &str, then: Then, status: u16, cause: &str) -> Result<()> {
    let (mut reader, mut writer) = tokio::io::split(visitor.tls(Version::HTTP_11).await?);
    let sending = async {
        _ = writer.write_all(request.as_bytes()).await;
        while writer.flush().await.is_ok() && matches!(then, Then::Drip) && writer.write_all(b"x").await.is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
        std::future::pending().await
    };
    let mut said = String::new();
    tokio::select! {
        () = sending => {}
        read = reader.read_to_string(&mut said) => drop(read.with_context(|| said.clone())?),
    }
    let is_one = said.starts_with(&format!("HTTP/1.1 {status} ")) && said.matches("HTTP/1.1 ").count() == 1;
    ensure!(is_one && said.contains(cause), "{said}");
    Ok(())
}

async fn told_to_calm_down(visitor: &Visitor, bytes: Vec<u8>) -> Result<()> {
    let mut tls = visitor.bare_http2(&bytes).await?;
    loop {
        match frames::read(&mut tls).await.context("it was closed with no GOAWAY")? {
            (kind, _, payload) if kind == Kind::GoAway as u8 => match payload[4..8] {
                [0, 0, 0, frames::ENHANCE_YOUR_CALM] => return Ok(()),
                _ => bail!("GOAWAY {payload:?}"),
            },
            _ => {}
        }
    }
}
