//! What gateway and guest say on a new link, before it turns to tunnels.

use std::time::Duration;

use hatchway_policy::record::Environment;
use hatchway_policy::{Execution, Sandbox};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Broken, VERSION};

/// The guest's VSOCK port.
pub const GUEST_PORT: u32 = 4998;

/// The guest speaks first.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestHello {
    pub last_served: Option<Sandbox>,
}

/// Sent only if the guest's hello passed. A restored guest does not know which execution it has become.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostHello {
    pub execution: Execution,
    /// How long parked sockets wait to be claimed.
    pub hold: Duration,
    pub environment: Environment,
}

/// The guest has taken the new link in place of any other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {}

/// Frames a message as the version, the length and the JSON. The first two are 16-bit and big-endian.
pub fn frame(message: &impl Serialize) -> Result<Vec<u8>, Broken> {
    let json = serde_json::to_vec(message).map_err(|_| Broken::Garbled)?;
    let length = u16::try_from(json.len()).map_err(|_| Broken::Garbled)?;
    Ok([&(VERSION as u16).to_be_bytes()[..], &length.to_be_bytes(), &json].concat())
}

pub async fn write(io: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> Result<(), Broken> {
    Ok(io.write_all(&frame(message)?).await?)
}

pub async fn read<T: DeserializeOwned>(io: &mut (impl AsyncRead + Unpin)) -> Result<T, Broken> {
    if u32::from(io.read_u16().await?) != VERSION {
        return Err(Broken::Version);
    }
    let mut json = vec![0; io.read_u16().await?.into()];
    io.read_exact(&mut json).await?;
    serde_json::from_slice(&json).map_err(|_| Broken::Garbled)
}

/// Reads one line of the VSOCK handshake, and not a byte past it.
pub async fn read_line(io: &mut (impl AsyncRead + Unpin)) -> Result<String, Broken> {
    let mut line = String::new();
    for _ in 0..32 {
        match io.read_u8().await? {
            b'\n' => return Ok(line),
            byte => line.push(byte.into()),
        }
    }
    Err(Broken::Garbled)
}
