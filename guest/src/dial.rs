//! Connects to the app.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hatchway_tunnel::open::GuestAnswer;
use hatchway_tunnel::socket::{Socket, leave_unpaced};
use tokio::net::{TcpSocket, TcpStream};

/// An app that was told to listen on `localhost` may have taken either address.
pub async fn dial(port: u16) -> Result<Socket, GuestAnswer> {
    let mut answer = GuestAnswer::PortClosed;
    for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        match connect(address, port).await {
            // With nothing listening on a high port, the kernel can connect a socket to itself.
            Ok(tcp) if tcp.local_addr().is_ok_and(|own| own.port() == port) => {}
            Ok(tcp) => return Socket::tcp(tcp).map_err(|_| GuestAnswer::Unable),
            Err(error) if address.is_ipv4() && error.kind() != ErrorKind::ConnectionRefused => {
                answer = GuestAnswer::Unable
            }
            Err(_) => {}
        }
    }
    Err(answer)
}

async fn connect(address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    leave_unpaced(&socket);
    socket.connect((address, port).into()).await
}
