//! Writes a request to a stream as HTTP/1.1, with its body as that arrives.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hatchway_tunnel::{Stream, coalesce};
use http_body::Body;

use crate::inflow::{Cut, Inflow};
use crate::rewrite;

const SMALL: u64 = 16 * 1024;

#[derive(Default)]
pub struct Upload {
    outgoing: Bytes,
    /// Absent if there is none, or no more. It is not read until there is a tunnel for it.
    body: Option<Box<Inflow>>,
    chunked: bool,
    /// How many more turns the head may wait for a small body, so that the app is woken once for both.
    patience: u8,
}

impl Upload {
    /// `head` is given the body's length, if that is known.
    pub fn new(head: impl FnOnce(Option<u64>) -> Bytes, body: Option<Box<Inflow>>) -> Self {
        let length = body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        let patience = if length.is_some_and(|length| (1..=SMALL).contains(&length)) { 2 } else { 0 };
        Self { outgoing: head(length), chunked: length.is_none(), body, patience }
    }

    /// With its body in memory, so that it can be sent again.
    pub fn whole(head: impl FnOnce(Option<u64>) -> Bytes, body: Bytes) -> Self {
        Self { outgoing: [head(Some(body.len() as u64)), body].concat().into(), ..Self::default() }
    }

    /// The same request again, if it has no body.
    pub fn copy(&self) -> Option<Self> {
        self.body.is_none().then(|| Self { outgoing: self.outgoing.clone(), ..Self::default() })
    }

    pub fn has_body(&self) -> bool {
        self.body.is_some()
    }

    pub fn is_done(&self) -> bool {
        self.outgoing.is_empty() && self.body.is_none()
    }

    /// A tunnel that takes no more is no error here: the app may have answered, and reading shows how it ended.
    pub fn poll(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<Result<(), Cut>> {
        while let (1.., Some(body)) = (self.patience, &mut self.body) {
            let Poll::Ready(frame) = Pin::new(&mut **body).poll_frame(cx) else {
                self.patience -= 1;
                if self.patience == 0 {
                    break;
                }
                coalesce::come_back_after_other_sockets(cx);
                return Poll::Pending;
            };
            let data = frame.ok_or(Cut::Failed)??.into_data().map_err(|_| Cut::Failed)?;
            self.outgoing = [&self.outgoing[..], &data].concat().into();
            self.body.take_if(|body| body.size_hint().exact() == Some(0));
        }
        loop {
            ready!(stream.poll_send(cx, &mut self.outgoing));
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(())) };
            let frame = ready!(Pin::new(&mut **body).poll_frame(cx)).transpose()?;
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(data)) if !self.chunked => {
                    self.body.take_if(|body| body.size_hint().exact() == Some(0));
                    self.outgoing = data;
                }
                Some(Ok(data)) if data.is_empty() => {}
                Some(Ok(data)) => {
                    self.outgoing = [format!("{:x}\r\n", data.len()).as_bytes(), &data, b"\r\n"].concat().into()
                }
                _ if !self.chunked => return Poll::Ready(Err(Cut::Failed)),
                last => {
                    let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    (self.outgoing, self.body) = (rewrite::last_chunk(trailers.unwrap_or_default()), None);
                }
            }
        }
    }
}
