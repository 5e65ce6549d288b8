//! Listening, and knowing when to stop.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};

/// `flag` is the setting that chose the address.
pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bind = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        // Accepted sockets inherit it.
        socket.set_tcp_nodelay(true)?;
        socket.bind(&address.into())?;
        socket.listen(65535)?;
        Ok(socket.into())
    };
    bind().map_err(|error: std::io::Error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use; stop what listens there, or choose another with {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"),
    })
}

/// Outlasts a shortage of descriptors, and connections that end before they are accepted.
pub async fn accept(listener: &tokio::net::TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                crate::limited!(warn, %error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

/// Takes as many descriptors as the hard limit allows.
pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Resolves on SIGTERM, SIGINT or SIGHUP. The handlers are in place when this returns.
pub fn told_to_stop() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Under `nohup` it is ignored, and must stay so.
    let heeds_hangup = procfs::process::Process::myself()?.status()?.sigign & 1 == 0;
    let mut hangup = signal(if heeds_hangup { SignalKind::hangup() } else { SignalKind::terminate() })?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// The one line that a part prints on standard output when it is ready: each listener's address, by its flag's name.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Listening(pub BTreeMap<String, SocketAddr>);

impl Listening {
    /// [`bind`], noting the address.
    pub fn bind(&mut self, address: SocketAddr, name: &str) -> Result<TcpListener> {
        let listener = bind(address, &format!("--{name}"))?;
        self.0.insert(name.into(), listener.local_addr()?);
        Ok(listener)
    }

    /// Keeps the listener of a process before this one, if that is at the address which is asked for.
    pub fn inherit(&mut self, listener: Option<TcpListener>, address: SocketAddr, name: &str) -> Result<TcpListener> {
        let is_asked = |at: SocketAddr| at.ip() == address.ip() && [0, at.port()].contains(&address.port());
        let Some(listener) = listener.filter(|listener| listener.local_addr().is_ok_and(is_asked)) else {
            return self.bind(address, name);
        };
        self.0.insert(name.into(), listener.local_addr()?);
        Ok(listener)
    }

    pub fn announce(&self) {
        use std::io::Write;
        tracing::info!(listening = ?self.0, "ready");
        // Under systemd. The process id is for a proxy that has taken over from another.
        if let Some((path, socket)) =
            std::env::var_os("NOTIFY_SOCKET").zip(std::os::unix::net::UnixDatagram::unbound().ok())
        {
            _ = socket.send_to(format!("MAINPID={}\nREADY=1", std::process::id()).as_bytes(), path);
        }
        // Nobody has to be reading.
        _ = writeln!(std::io::stdout(), "{}", serde_json::json!(self));
    }
}
