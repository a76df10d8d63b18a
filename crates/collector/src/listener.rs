//! Where the keeper listens, and who is let in.

use std::{
    env, fs,
    io::BufReader,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::mpsc::Sender,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    collector::Message,
    wire::{self, Join},
};

const ADDRESS: &str = "TPGATE_ADDRESS";
const KEEPER: &str = "TPGATE_COLLECTOR";
const SECRET: &str = "TPGATE_SECRET";

#[derive(Clone, Serialize, Deserialize)]
pub struct CollectorAddress {
    pub addresses: Vec<SocketAddr>,
    pub secret: String,
}

impl CollectorAddress {
    /// The variables that carry it from a launcher to its ranks.
    pub const VARIABLES: [&str; 2] = [KEEPER, SECRET];

    pub fn to_environment(&self) -> [(&'static str, String); 2] {
        let addresses: Vec<String> = self.addresses.iter().map(ToString::to_string).collect();
        [(KEEPER, addresses.join(",")), (SECRET, self.secret.clone())]
    }

    pub fn from_environment() -> Option<Self> {
        let addresses = env::var(KEEPER).ok()?.split(',').flat_map(str::parse).collect();
        Some(Self { addresses, secret: env::var(SECRET).ok()? })
    }
}

/// The same for two processes exactly when they share a loopback interface.
pub fn place() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} {}", tpgate_base::host::name(), boot.trim(), network.display())
}

pub fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no random numbers: {error}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// The address to listen on, and those to give out.
fn addresses(local: bool) -> Result<(IpAddr, Vec<IpAddr>)> {
    let chosen = match env::var(ADDRESS) {
        _ if local => Ipv4Addr::LOCALHOST.into(),
        Ok(text) => text.parse().with_context(|| format!("{ADDRESS} is not an IP address"))?,
        Err(_) => {
            let own = nix::ifaddrs::getifaddrs()?
                .filter(|interface| interface.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP))
                .filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
            let own: Vec<IpAddr> = own.filter(|ip| !ip.is_loopback()).map(Into::into).collect();
            ensure!(!own.is_empty(), "no IPv4 address that other hosts can reach; set {ADDRESS}");
            return Ok((Ipv4Addr::UNSPECIFIED.into(), own));
        }
    };
    Ok((chosen, vec![chosen]))
}

/// Starts listening. Everything that ranks send goes to `news`.
pub fn open(local: bool, world: usize, news: Sender<Message>) -> Result<CollectorAddress> {
    let (bound, given) = addresses(local)?;
    let listener = TcpListener::bind((bound, 0))
        .with_context(|| format!("cannot listen on {bound}; check {ADDRESS}"))?;
    let (port, secret) = (listener.local_addr()?.port(), random_word()?);
    let addresses = given.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    let address = CollectorAddress { addresses, secret: secret.clone() };
    let (seats, taken) = (world, std::sync::Arc::new(std::sync::Mutex::new(Vec::new())));
    thread::spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                thread::sleep(super::BEAT);
                continue;
            };
            let (secret, news, taken) = (secret.clone(), news.clone(), taken.clone());
            let _ = thread::Builder::new().spawn(move || {
                let admit = |join: &Join| {
                    let Ok(mut taken) = taken.lock() else { return false };
                    let fresh = join.rank.0 < seats && !taken.contains(&join.rank);
                    (same(&join.secret, &secret) && fresh).then(|| taken.push(join.rank)).is_some()
                };
                serve(stream, admit, &news)
            });
        }
    });
    Ok(address)
}

/// Takes as long wherever the two differ.
fn same(offered: &str, secret: &str) -> bool {
    let difference = offered.bytes().zip(secret.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
    offered.len() == secret.len() && difference == 0
}

fn serve(
    mut stream: TcpStream,
    admit: impl Fn(&Join) -> bool,
    news: &Sender<Message>,
) -> Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let join: Join = wire::receive(&mut stream, wire::MAX_STRANGER_BYTES)?;
    ensure!(admit(&join), "a stranger");
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(Some(super::BEAT))?;
    stream.set_nodelay(true)?;
    let rank = join.rank;
    news.send(Message::Joined(rank, join.host, stream.try_clone()?))?;
    let mut reader = BufReader::new(stream);
    while let Ok(message) = wire::receive(&mut reader, wire::MAX_BYTES) {
        news.send(Message::Heard(rank, Box::new(message)))?;
    }
    Ok(news.send(Message::Closed(rank, Instant::now()))?)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use tpgate_base::ids::Rank;

    #[test]
    fn only_a_rank_of_the_run_with_its_secret_is_let_in_and_only_once() {
        let (sender, news) = std::sync::mpsc::channel();
        let CollectorAddress { addresses, secret } = open(true, 2, sender).unwrap();
        assert!(addresses[0].ip().is_loopback());
        let knock = |secret: &str, rank| {
            let mut stream = TcpStream::connect(addresses[0]).unwrap();
            let join = Join { secret: secret.into(), rank: Rank(rank), host: "a".into() };
            wire::send(&mut stream, &join).unwrap();
            stream
        };
        let _held = knock(&secret, 1);
        assert!(matches!(news.recv().unwrap(), Message::Joined(Rank(1), ..)));
        for (secret, rank) in [("", 0), (&"0".repeat(32), 0), (&secret, 2), (&secret, 1)] {
            assert_eq!(knock(secret, rank).read(&mut [0]).unwrap(), 0);
        }
        assert!(news.try_recv().is_err());
    }
}
