//! Clients that keep a sandbox busy, and check every byte that they get.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use hatchway_api::secret::random_hex;
use http::Version;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::pattern::Pattern;
use crate::soon;
use crate::web::{Connection, Reply, Visitor, echo, full, streamed};

#[derive(Default, Clone)]
pub struct Load {
    stop: CancellationToken,
    tasks: TaskTracker,
    pub counts: Arc<Counts>,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub requests: AtomicU64,
    pub posts: AtomicU64,
    pub messages: AtomicU64,
    pub streamed_bytes: AtomicU64,
    pub failures: Mutex<Vec<String>>,
}

impl Load {
    /// GETs and POSTs in turn, as fast as they are answered. `name` is the witness that they must reach.
    pub fn requests(&self, mut connection: Connection, name: &str) {
        let (load, name, client) = (self.clone(), name.to_owned(), random_hex(6));
        self.spawn("requests", async move {
            for number in (0_u64..).take_while(|_| !load.stop.is_cancelled()) {
                load.request(&mut connection, &name, &client, number).await?;
            }
            Ok(())
        });
    }

    /// The same at a gentler pace, on a new connection whenever the last is closed in good order, and now and then anyway.
    pub fn visits(&self, visitor: &Visitor, version: Version, name: &str) {
        let (load, visitor, name, client) = (self.clone(), visitor.clone(), name.to_owned(), random_hex(6));
        self.spawn("visits", async move {
            let mut connection = visitor.connect(version).await;
            for number in (0_u64..).take_while(|_| !load.stop.is_cancelled()) {
                let closes =
                    load.request(&mut connection, &name, &client, number).await?.header("connection") == "close";
                sleep(Duration::from_millis(10)).await;
                if closes || connection.is_closed() || number % 25 == 0 {
                    connection = visitor.connect(version).await;
                }
            }
            Ok(())
        });
    }

    async fn request(&self, connection: &mut Connection, name: &str, client: &str, number: u64) -> Result<Reply> {
        let is_post = number % 2 == 1;
        let (request, body) = match is_post {
            true => (connection.request("POST", &format!("/once/{name}/{client}/{number}")), "body"),
            false => (connection.request("GET", "/"), ""),
        };
        let reply = connection.exchange(request, full(body)).await?;
        ensure!(reply.status == 200 && reply.text() == name, "{:?} {}", reply.outcome(), reply.text());
        self.counts.requests.fetch_add(1, Relaxed);
        self.counts.posts.fetch_add(is_post.into(), Relaxed);
        Ok(reply)
    }

    /// Messages of many sizes, up to `largest`, with `pause` between them.
    pub async fn websocket(&self, visitor: &Visitor, largest: usize, pause: Duration) {
        let (load, mut socket, mut pattern) = (self.clone(), visitor.websocket().await, Pattern::default());
        self.spawn("a WebSocket", async move {
            loop {
                // Once more after the stop, to show that it is open to the end.
                let is_last = load.stop.run_until_cancelled(sleep(pause)).await.is_none();
                echo(&mut socket, pattern.take(1 + pattern.0 as usize % largest)).await?;
                load.counts.messages.fetch_add(1, Relaxed);
                if is_last {
                    return Ok(socket.close(None).await?);
                }
            }
        });
    }

    pub async fn events(&self, visitor: &Visitor, version: Version) {
        let mut connection = visitor.connect(version).await;
        let (load, mut body) = (self.clone(), connection.open("/events").await);
        self.spawn("an event stream", async move {
            let (_connection, mut seen, mut count) = (connection, Vec::new(), 0_u64);
            loop {
                let is_last = load.stop.is_cancelled();
                seen.extend(body.frame().await.context("it ended")??.into_data().unwrap_or_default());
                while let event = format!("data: {count}\n\n")
                    && seen.len() >= event.len()
                {
                    ensure!(seen.drain(..event.len()).eq(event.bytes()), "event {count} is wrong");
                    count += 1;
                }
                if is_last {
                    return Ok(());
                }
            }
        });
    }

    /// One endless download, read at a few megabytes a second so that every buffer on its way stays full.
    pub async fn download(&self, visitor: &Visitor, version: Version) {
        let mut connection = visitor.connect(version).await;
        let (load, mut body) = (self.clone(), connection.open("/download/1000000000000").await);
        self.spawn("a download", async move {
            let (_connection, mut pattern) = (connection, Pattern::default());
            // It goes on after the stop, past all that can have been buffered.
            let mut after_stop = 0;
            while after_stop < 24 << 20 {
                let data = body.frame().await.context("it ended")??.into_data().unwrap_or_default();
                pattern.check(&data)?;
                load.counts.streamed_bytes.fetch_add(data.len() as u64, Relaxed);
                match load.stop.is_cancelled() {
                    true => after_stop += data.len(),
                    false => sleep(Duration::from_micros(data.len() as u64 / 8)).await,
                }
            }
            Ok(())
        });
    }

    /// One upload that lasts until the stop.
    pub async fn upload(&self, visitor: &Visitor, version: Version) {
        let (load, mut connection, sent) = (self.clone(), visitor.connect(version).await, Arc::new(AtomicU64::new(0)));
        let counted = sent.clone();
        let pieces = stream::iter(Pattern::pieces(u64::MAX)).then(async |piece| {
            sleep(Duration::from_millis(10)).await;
            piece
        });
        let pieces = pieces.take_until(self.stop.clone().cancelled_owned());
        let body = streamed(pieces.inspect(move |piece| _ = counted.fetch_add(piece.len() as u64, Relaxed)));
        self.spawn("an upload", async move {
            let reply = connection.exchange(connection.request("POST", "/upload"), body).await?;
            ensure!(reply.text() == sent.load(Relaxed).to_string(), "{:?} {}", reply.outcome(), reply.text());
            load.counts.streamed_bytes.fetch_add(sent.load(Relaxed), Relaxed);
            Ok(())
        });
    }

    fn spawn(&self, what: &'static str, client: impl Future<Output = Result<()>> + Send + 'static) {
        let (counts, client) = (self.counts.clone(), tokio::spawn(client));
        self.tasks.spawn(async move {
            if let Err(error) = client.await.unwrap_or_else(|panic| Err(panic.into())) {
                counts.failures.lock().push(format!("{what}: {error:#}"));
            }
        });
    }

    pub fn failures(&self) -> Vec<String> {
        self.counts.failures.lock().clone()
    }

    /// Returns once more requests have been answered, so that what is done next is done under load.
    pub async fn progress(&self) {
        let before = self.counts.requests.load(Relaxed);
        crate::until("more requests are answered", async || {
            assert_eq!(self.failures(), [""; 0]);
            self.counts.requests.load(Relaxed) > before
        })
        .await;
    }

    /// Stops the clients, and gives whatever went wrong.
    pub async fn finish(&self) -> Vec<String> {
        self.stop.cancel();
        self.tasks.close();
        soon("the load to stop", self.tasks.wait()).await;
        self.failures()
    }
}
