//! The values from which the HTML report draws a fleet's hosts and links.

use serde_json::{Value, json};
use tpgate_base::text::printable;

use crate::verdict::fleet::{Fleet, State};

/// With more hosts than this, the table of links has only those at a suspect or slow link.
const MAX_LINK_HOSTS: usize = 64;

pub fn section(fleet: &Fleet) -> Value {
    let (hosts, links) = (&fleet.map.hosts, &fleet.map.links);
    let mut shown = Vec::from_iter(0..hosts.len());
    if hosts.len() > MAX_LINK_HOSTS {
        let odd = links.iter().filter(|(_, state)| **state >= State::Slow);
        shown = odd.flat_map(|(ends, _)| [ends.0, ends.1]).collect();
        shown.sort();
        shown.dedup();
        shown.truncate(MAX_LINK_HOSTS);
    }
    let row = |&a: &usize| {
        let cell = |&b: &usize| {
            let state = links.get(&(a.min(b), a.max(b))).unwrap_or(&State::Untested);
            json!([(a != b).then_some(state), printable(&hosts[b].0)])
        };
        json!({"host": printable(&hosts[a].0), "cells": Vec::from_iter(shown.iter().map(cell))})
    };
    let host = |(name, devices): &(String, Vec<(String, State)>)| {
        let devices = devices.iter().map(|(device, state)| json!([state, printable(device)]));
        json!({"name": printable(name), "devices": Vec::from_iter(devices)})
    };
    json!({
        "coverage": fleet.coverage(),
        "cleared": fleet.cleared.len(),
        "hosts": Vec::from_iter(hosts.iter().map(host)),
        "links": Vec::from_iter(shown.iter().filter(|_| shown.len() > 1).map(row)),
        "drain": Vec::from_iter(fleet.drain.iter().map(|line| printable(line))).join("\n"),
    })
}
