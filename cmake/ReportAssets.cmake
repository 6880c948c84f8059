# The report's style sheet and scripts become strings in report_assets.h, so that the library needs no file beside it.
set(report_folder "${PROJECT_SOURCE_DIR}/src/frontend/report/page")
set(report_scripts series.js scales.js painter.js chart.js curves.js live.js page.js)
list(TRANSFORM report_scripts PREPEND "${report_folder}/")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${report_folder}/style.css" ${report_scripts})

file(READ "${report_folder}/style.css" report_style)
set(report_script "")
foreach(path ${report_scripts})
  file(READ "${path}" content)
  string(APPEND report_script "${content}\n")
endforeach()
configure_file("${CMAKE_CURRENT_LIST_DIR}/report_assets.h.in" "${PROJECT_BINARY_DIR}/generated/report_assets.h" @ONLY)
target_include_directories(tensorkeep PRIVATE "${PROJECT_BINARY_DIR}/generated")
