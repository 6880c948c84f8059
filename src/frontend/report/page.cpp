#include "frontend/report/page.h"

#include "frontend/report/html.h"
#include "report_assets.h"
#include "tasks/history.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

std::string whole_page(const PageContent& content, const PageAge& age) {
  const std::string nonce = random_token() + random_token() + random_token() + random_token();
  const std::string failure =
      age.failure.empty()
          ? ""
          : html::message("What follows is out of date, as the run cannot be read: " + age.failure, "alert");
  return text(R"html(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'nonce-{0}'; img-src data:; frame-src 'self' file:">
<link rel="icon" href="data:,">
<title>{1}</title>
<style>
{2}</style></head>
<body>
<header><h1>{1}</h1><p id="age" data-written="{3:.3f}" data-good-for="{4:.0f}" data-refresh="{5}">Written {6} UTC</p></header>
<div id="above">
{7}{8}</div>
<section id="curves"><noscript><p class="alert">The curves need JavaScript.</p></noscript></section>
<div id="below">
{9}</div>
<script type="application/json" id="data">{10}</script>
<script nonce="{0}">
"use strict";
{11}</script>
</body></html>
)html",
              nonce, html::escaped(content.title), kReportStyle, age.written, age.good_for, age.refresh_seconds,
              utc_time(age.written), failure, content.above, content.below, content.charts_json, kReportScript);
}

}  // namespace tensorkeep
