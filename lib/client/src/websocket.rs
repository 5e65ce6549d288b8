//! The WebSockets that Hatchway ends itself, and raw TCP inside one.

use std::io::{self, ErrorKind};

use futures_util::{SinkExt, StreamExt};
use hatchway_api::guest::socket::LARGEST_MESSAGE;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_util::io::ReaderStream;

const END_OF_FILE: &str = "eof";

pub fn config() -> WebSocketConfig {
    let config = WebSocketConfig::default().read_buffer_size(16 * 1024).write_buffer_size(0);
    config.max_message_size(Some(LARGEST_MESSAGE)).max_frame_size(Some(LARGEST_MESSAGE))
}

/// Bytes go as binary messages, and the end of each half as the text `eof`. A WebSocket that ends before both have is
/// an error, so nothing cut short looks whole.
pub async fn carry<S>(socket: &mut WebSocketStream<S>, io: impl AsyncRead + AsyncWrite) -> io::Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let ((mut sink, mut source), (reader, mut writer)) = (socket.split(), tokio::io::split(io));
    let cut = || io::Error::new(ErrorKind::ConnectionReset, "the connection was cut");
    let outward = async {
        let mut pieces = ReaderStream::with_capacity(reader, 64 * 1024);
        while let Some(piece) = pieces.next().await {
            sink.send(Message::Binary(piece?)).await.map_err(|_| cut())?;
        }
        sink.send(END_OF_FILE.into()).await.map_err(|_| cut())
    };
    let inward = async {
        loop {
            match source.next().await {
                Some(Ok(Message::Binary(bytes))) => {
                    writer.write_all(&bytes).await?;
                    writer.flush().await?;
                }
                Some(Ok(Message::Text(text))) if text == END_OF_FILE => return writer.shutdown().await,
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                _ => return Err(cut()),
            }
        }
    };
    tokio::try_join!(outward, inward).map(drop)
}
