//! The collector's TCP listener. It accepts only ranks that present this run's secret.

use std::{
    collections::BTreeSet,
    env, fs,
    io::BufReader,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    sync::{Arc, Mutex, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use super::{
    collector::Message,
    wire::{self, Join},
};

const ADDRESS_VARIABLE: &str = "TPGATE_ADDRESS";
const COLLECTOR_VARIABLE: &str = "TPGATE_COLLECTOR";
const SECRET_VARIABLE: &str = "TPGATE_SECRET";

/// What a rank needs in order to connect: the addresses to try, and the run's secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct CollectorAddress {
    pub addresses: Vec<SocketAddr>,
    pub secret: String,
}

impl CollectorAddress {
    /// The environment variables that carry the address from `tpgate-launch` to its ranks.
    pub const VARIABLES: [&str; 2] = [COLLECTOR_VARIABLE, SECRET_VARIABLE];

    pub fn to_environment(&self) -> [(&'static str, String); 2] {
        let addresses: Vec<String> = self.addresses.iter().map(ToString::to_string).collect();
        [(COLLECTOR_VARIABLE, addresses.join(",")), (SECRET_VARIABLE, self.secret.clone())]
    }

    pub fn from_environment() -> Option<Self> {
        let addresses =
            env::var(COLLECTOR_VARIABLE).ok()?.split(',').flat_map(str::parse).collect();
        Some(Self { addresses, secret: env::var(SECRET_VARIABLE).ok()? })
    }
}

/// Returns an id that is equal for two processes exactly when they share a loopback interface.
pub fn loopback_id() -> String {
    let boot = tpgate_base::host::boot_id().unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} {}", tpgate_base::host::name(), boot.trim(), network.display())
}

pub fn random_hex() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no random numbers: {error}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Returns the address to listen on, and the addresses to give to the ranks.
fn addresses(local: bool) -> Result<(IpAddr, Vec<IpAddr>)> {
    let chosen = match env::var(ADDRESS_VARIABLE) {
        _ if local => Ipv4Addr::LOCALHOST.into(),
        Ok(text) => {
            text.parse().with_context(|| format!("{ADDRESS_VARIABLE} is not an IP address"))?
        }
        Err(_) => {
            let own = nix::ifaddrs::getifaddrs()?
                .filter(|interface| interface.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP))
                .filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
            let own: Vec<IpAddr> = own.filter(|ip| !ip.is_loopback()).map(Into::into).collect();
            ensure!(
                !own.is_empty(),
                "no IPv4 address that other hosts can reach; set {ADDRESS_VARIABLE}"
            );
            return Ok((Ipv4Addr::UNSPECIFIED.into(), own));
        }
    };
    Ok((chosen, vec![chosen]))
}

/// Stops listening when it is dropped. A night has a listener for each of its jobs.
pub struct Listening(Arc<TcpListener>);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = shutdown(self.0.as_raw_fd(), Shutdown::Both);
    }
}

/// Starts listening, and forwards everything that the ranks send to `sender`. Each rank may connect
/// only once.
pub fn open(
    local: bool,
    world: usize,
    sender: Sender<Message>,
) -> Result<(CollectorAddress, Listening)> {
    let (bound, advertised) = addresses(local)?;
    let listener = TcpListener::bind((bound, 0))
        .with_context(|| format!("cannot listen on {bound}; check {ADDRESS_VARIABLE}"))?;
    let (port, secret) = (listener.local_addr()?.port(), random_hex()?);
    let addresses = advertised.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    let address = CollectorAddress { addresses, secret: secret.clone() };
    let joined = Arc::new(Mutex::new(BTreeSet::new()));
    let admit = move |join: &Join| {
        constant_time_eq(&join.secret, &secret)
            && join.rank.0 < world
            && joined.lock().is_ok_and(|mut joined| joined.insert(join.rank))
    };
    let listener = Arc::new(listener);
    let listening = Listening(listener.clone());
    thread::spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                thread::sleep(super::HEARTBEAT_INTERVAL);
                if Arc::strong_count(&listener) == 1 {
                    break;
                }
                continue;
            };
            let (admit, sender) = (admit.clone(), sender.clone());
            let _ = thread::Builder::new().spawn(move || serve(stream, admit, &sender));
        }
    });
    Ok((address, listening))
}

/// Compares two secrets in a time that does not depend on where they differ.
fn constant_time_eq(offered: &str, secret: &str) -> bool {
    let difference = offered.bytes().zip(secret.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
    offered.len() == secret.len() && difference == 0
}

fn serve(
    mut stream: TcpStream,
    admit: impl Fn(&Join) -> bool,
    sender: &Sender<Message>,
) -> Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let join: Join = wire::receive(&mut stream, wire::MAX_HANDSHAKE_BYTES)?;
    ensure!(admit(&join), "a wrong secret, or a rank that is unknown or doubled");
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(Some(super::HEARTBEAT_INTERVAL))?;
    stream.set_nodelay(true)?;
    let rank = join.rank;
    sender.send(Message::Joined(rank, join.host, stream.try_clone()?))?;
    let mut reader = BufReader::new(stream);
    while let Ok(message) = wire::receive(&mut reader, wire::MAX_BYTES) {
        sender.send(Message::Received(rank, Box::new(message)))?;
    }
    Ok(sender.send(Message::Closed(rank, Instant::now()))?)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use tpgate_base::ids::Rank;

    use super::*;

    #[test]
    fn only_a_rank_of_the_run_with_its_secret_is_accepted_and_only_once() {
        let (sender, messages) = std::sync::mpsc::channel();
        let (CollectorAddress { addresses, secret }, _listening) = open(true, 2, sender).unwrap();
        assert!(addresses[0].ip().is_loopback());
        let connect = |secret: &str, rank| {
            let mut stream = TcpStream::connect(addresses[0]).unwrap();
            let join = Join { secret: secret.into(), rank: Rank(rank), host: "a".into() };
            wire::send(&mut stream, &join).unwrap();
            stream
        };
        let _first_connection = connect(&secret, 1);
        assert!(matches!(messages.recv().unwrap(), Message::Joined(Rank(1), ..)));
        for (secret, rank) in [("", 0), (&"0".repeat(32), 0), (&secret, 2), (&secret, 1)] {
            assert_eq!(connect(secret, rank).read(&mut [0]).unwrap(), 0);
        }
        assert!(messages.try_recv().is_err());
    }

    #[test]
    fn a_listener_that_is_dropped_ends_its_thread() {
        let (sender, messages) = std::sync::mpsc::channel();
        drop(open(true, 1, sender).unwrap());
        let ended = messages.recv_timeout(Duration::from_secs(30)).err();
        assert_eq!(ended, Some(std::sync::mpsc::RecvTimeoutError::Disconnected));
    }
}
