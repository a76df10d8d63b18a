use crate::*;

fn page(verdict: &Verdict) -> String {
    published(verdict, "report.html")
}

fn heat_map(sites: Vec<SiteErrors>, blamed: &[usize]) -> String {
    let case = CaseVerdict { error_over_bound: sites, ..case("a", Outcome::Fail) };
    page(&verdict(vec![case], vec![finding(None, blamed, "wrong")]))
}

#[test]
fn a_failure_starts_with_its_cause_and_lists_failed_cases_first() {
    let cases = vec![full_case("<p>"), not_run("n", false), case("f", Outcome::Fail)];
    let hosts: String = ('a'..='s').collect();
    let text = page(&on_hosts(&hosts, cases, vec![finding(Some("f"), &[1], "one")]));
    assert_has(
        &text,
        &[
            "<b>Blamed:</b> rank 1",
            "parity in f:",
            "<b>one</b></p><pre>evidence of one</pre>",
            "\"name\">f<",
            "\"name\">n<",
            "\"name\">&lt;p&gt;<",
            "3 in the prompt, 2 new",
            "<code>b</code> on rank 1",
            "and 3 other values",
        ],
    );
    assert_lacks(&text, &["Missing:"]);
}

#[test]
fn the_heat_map_has_a_column_for_each_layer_and_a_shade_for_each_size_of_error() {
    let sites = [
        (Site::EMBED, Some(0.001)),
        (Site::LOGITS, Some(0.01)),
        (Site::at(0, Op::Attention), Some(1.0)),
        (Site::at(0, Op::Mlp), Some(1.1)),
        (Site::at(1, Op::Mlp), None),
    ];
    let text = heat_map(sites.map(|(site, ratio)| errors(site, &[ratio, Some(0.0)])).into(), &[1]);
    assert_has(
        &text,
        &[
            "\"1\">embed<",
            "\"1\">logits<",
            "\"2\">0<",
            "\"1\">1<",
            "\"row\">rank 0<",
            "\"s0\" title=\"rank 0, embed: 1.0e-3 of the bound\"",
            "\"s1\"",
            "\"s4\"",
            "\"over\"",
            "\"none\" title=\"rank 0, layer 1 mlp: not measured\"",
            "\"blamed\">rank 1<",
        ],
    );
}

#[test]
fn suspects_get_rows_of_their_own_and_other_rows_show_their_worst_rank() {
    let mut ratios = vec![Some(0.02); 128];
    (ratios[41], ratios[42], ratios[45]) = (None, Some(0.9), Some(0.3));
    ratios[61] = Some(f32::NAN);
    let text = heat_map(vec![errors(Site::EMBED, &ratios)], &[9, 128]);
    assert_has(
        &text,
        &[
            ">rank 8<",
            "\"blamed\">rank 9<",
            ">ranks 10 and 11<",
            "\"row\">ranks 40-43</th><td class=\"none\" title=\"rank 41,",
            ">ranks 44-47</th><td class=\"s3\" title=\"rank 45,",
            ">rank 61</th><td class=\"over\"",
        ],
    );
    assert_lacks(&text, &["rank 128,"]);
}

#[test]
fn in_a_row_of_wrong_ranks_nan_is_the_worst() {
    let mut ratios = vec![Some(2.0); 128];
    (ratios[101], ratios[102], ratios[105]) = (Some(-f32::NAN), Some(f32::INFINITY), Some(3.0));
    let text = heat_map(vec![errors(Site::EMBED, &ratios)], &[]);
    assert_has(
        &text,
        &[">rank 7<", ">ranks 8-11<", "rank 101, embed: NaN", "rank 105, embed: 3.0e0"],
    );
}

#[test]
fn among_1024_ranks_the_wrong_one_has_its_own_row_and_a_gap_still_shows() {
    let mut ratios = vec![vec![Some(0.02); 1024]; 128];
    (ratios[14][777], ratios[3][40]) = (Some(f32::NAN), None);
    let sites = (0..128).map(|layer| errors(Site::at(layer, Op::Mlp), &ratios[layer]));
    let text = heat_map(sites.collect(), &[]);
    let gap = r#""none" title="rank 40, layer 3 mlp: not measured"#;
    let wrong = r#""over" title="rank 777, layer 14 mlp: NaN"#;
    assert_has(&text, &[gap, ">ranks 768-776</th>", ">rank 777</th>", wrong]);
    assert_eq!(text.matches("<td class=\"over\"").count(), 1);
    assert!(text.matches("<tr>").count() < 40 && text.len() < 400_000);
}
