"""The benchmark report: one HTML page with the table and the plots. It has no script, and fetches nothing."""

from base64 import b64encode

from jinja2 import Environment

from baton.benchmarks.plots import plots
from baton.benchmarks.results import Results
from baton.benchmarks.tables import load_of, notes, table

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Baton benchmark</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 72rem; margin: 2rem auto;
         padding: 0 1rem }
  .figures { overflow-x: auto; margin: 1.5rem 0 }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
  td, tbody th { white-space: nowrap }
  tbody th { text-align: left; font-weight: normal }
  dt { font-weight: 600; margin-top: .5rem }
  img { width: 34rem; max-width: 100%; margin: .5rem }
</style>
<h1>Benchmark</h1>
<dl>
{% for each in results %}
  <dt>{{ each.name }}</dt>
  <dd>{{ each.model }}; {{ each.traffic }}</dd>
  {% for note in notes(each) %}<dd>{{ note }}</dd>{% endfor %}
{% endfor %}
</dl>
<div class="figures"><table>
<thead>
  <tr><td></td>{% for each in results %}<th colspan="{{ each.runs|length }}">{{ each.name }}</th>{% endfor %}</tr>
  <tr><td></td>{% for run in runs %}<th>{{ load_of(run) }}</th>{% endfor %}</tr>
</thead>
<tbody>
{% for row in table(runs) %}
  <tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
{% for title, data in images %}<img alt="{{ title }}" src="data:image/svg+xml;base64,{{ data }}">
{% endfor %}
</html>
"""


def page(results: list[Results]) -> str:
    results = [each for each in results if each.runs]
    return (
        Environment(autoescape=True, trim_blocks=True)
        .from_string(_PAGE, {"notes": notes, "table": table, "load_of": load_of})
        .render(
            results=results,
            runs=[run for each in results for run in each.runs],
            images=[(title, b64encode(svg.encode()).decode()) for title, svg in plots(results)],
        )
    )
