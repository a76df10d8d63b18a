//! Formats rows of text as a table with aligned columns.

pub fn render(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let printable =
        |row: Vec<String>| row.iter().map(|cell| crate::text::printable(cell)).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(printable).collect();
    let width = |at: usize| rows.iter().filter_map(|row| Some(row.get(at)?.chars().count())).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count() + 2));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
