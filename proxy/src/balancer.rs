//! The PROXY protocol, by which a load balancer that passes TLS through says who its client is.

use std::net::IpAddr;
use std::time::Duration;

use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const LARGEST_HEADER: usize = 2048;

/// Takes the header, of either version, and not a byte more. A balancer's own health check names no client.
pub async fn client(tcp: &mut TcpStream, balancer: IpAddr) -> Option<IpAddr> {
    let mut bytes = vec![0; LARGEST_HEADER];
    loop {
        let arrived = tcp.peek(&mut bytes).await.ok().filter(|count| *count > 0)?;
        match ProxyHeader::parse(&bytes[..arrived], ParseConfig::default()) {
            Ok((header, length)) => {
                let client = header.proxied_address().map_or(balancer, |addresses| addresses.source.ip());
                return tcp.read_exact(&mut bytes[..length]).await.ok().map(|_| client);
            }
            // A peek does not wait for more than it has seen.
            Err(Error::BufferTooShort) if arrived < LARGEST_HEADER => {
                tokio::time::sleep(Duration::from_millis(10)).await
            }
            Err(_) => {
                hatchway_node::limited!(warn, %balancer, "refused a connection with no PROXY header");
                return None;
            }
        }
    }
}
