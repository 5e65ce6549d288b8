//! Runs a command in a sandbox.

use std::time::Duration;

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use hatchway_api::guest::Operation;
use hatchway_api::guest::process::*;
use hatchway_api::guest::rpc::{self, Data, Empty, FaultCode};
use tokio::io::AsyncRead;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use crate::Error;
use crate::sandbox::{Messages, Sandbox, streamed, whole};

/// Well inside the time that a proxy lets a request go silent for.
const KEEPALIVE_EVERY: Duration = Duration::from_secs(60);

pub struct Running<'a> {
    pub pid: u32,
    sandbox: &'a Sandbox,
    messages: Messages,
}

pub enum Said {
    Output(Output),
    End(End),
}

impl Running<'_> {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Said, Error> {
        loop {
            match self.messages.next(self.sandbox).await? {
                Some(Progress { event: Event::Data(output) }) => return Ok(Said::Output(output)),
                Some(Progress { event: Event::End(end) }) => return Ok(Said::End(end)),
                Some(_) => {}
                None => return Err(FaultCode::Internal.saying("the guest did not say how the command ended").into()),
            }
        }
    }
}

impl Sandbox {
    /// `user` is empty for the default one.
    pub async fn start(&self, start: &Start, user: &str) -> Result<Running<'_>, Error> {
        let body = self.send(Operation::Start, "", rpc::STREAMING, whole(rpc::envelope(start)), user).await?;
        let mut messages = Messages { body, arrived: BytesMut::new() };
        match messages.next(self).await? {
            Some(Progress { event: Event::Start { pid } }) => Ok(Running { pid, sandbox: self, messages }),
            _ => Err(FaultCode::Internal.saying("the guest did not say that the command started").into()),
        }
    }

    /// Gives a process all of `input`, and then end-of-file.
    pub async fn feed(&self, pid: u32, input: impl AsyncRead + Send + Unpin + 'static) -> Result<(), Error> {
        let selected = Selected { process: Selector::Pid(pid) };
        let mut pieces = ReaderStream::with_capacity(input, 64 * 1024).peekable();
        if std::pin::Pin::new(&mut pieces).peek().await.is_some() {
            let messages = stream::unfold(pieces, async |mut pieces| {
                let message = match timeout(KEEPALIVE_EVERY, pieces.next()).await {
                    Ok(piece) => piece?.map(|bytes| StreamInput::Data { input: Input::Stdin(Data(bytes)) }),
                    Err(_) => Ok(StreamInput::Keepalive(Empty {})),
                };
                Some((message, pieces))
            });
            let messages = stream::iter([Ok(StreamInput::Start(selected.clone()))]).chain(messages);
            let body = streamed(messages.map_ok(|message| rpc::envelope(&message)));
            let body = self.send(Operation::StreamInput, "", rpc::STREAMING, body, "").await?;
            Messages { body, arrived: BytesMut::new() }.next::<Empty>(self).await?;
        }
        self.call::<Empty>(Operation::CloseStdin, &selected).await.map(drop)
    }

    pub async fn signal(&self, pid: u32, signal: i32) -> Result<(), Error> {
        let message = SendSignal { process: Selector::Pid(pid), signal: Signal::Number(signal) };
        self.call::<Empty>(Operation::SendSignal, &message).await.map(drop)
    }
}
